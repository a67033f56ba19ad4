// The maths of one (row, draw) pair, shared by the CPU and CUDA kernels.
//
// With u the unit embedding, q a draw and w a unit centre, the pair's feature is v = r (u + q),
// r = 1 / |u + q|, so its cosine to class j is r (A_j + P_j) with A = u.w and P = q.w.
// The label's class is worked out here, in double. The pair pass handles every other class, in
// float and in base 2.
#pragma once

#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define ANGAUG_INLINE __host__ __device__ __forceinline__
#define ANGAUG_UNROLL _Pragma("unroll")
#else
#define ANGAUG_INLINE inline __attribute__((always_inline))
#define ANGAUG_UNROLL _Pragma("GCC unroll 16")
#endif

namespace angaug {

constexpr double kPi = 3.14159265358979323846;
constexpr double kLog2E = 1.44269504088896340736, kLn2 = 1 / kLog2E;
constexpr double kMinNorm = 1e-12;        // F.normalize's floor
constexpr double kMaxCosine = 1 - 1e-13;  // the angle has no derivative at +-1
constexpr float kMasked = -1e30f;         // stands in A for the label's class and for padding

struct Margin {
  double scale, m1, m2, m3, cos_m2, sin_m2;
};

// A pair and its label's class.
struct Target {
  double r;
  double cosine;
  double logit;  // NaN where the label is not among these classes
  double slope;  // d logit / d cosine
};

// A pair's sums over some of the other classes, with x the logit in base 2.
struct Sums {
  float shift;
  float total;   // sum of 2^(x - shift)
  float moment;  // sum of 2^(x - shift) x
};

// What backward needs of a pair, per unit of its row's upstream gradient.
struct alignas(16) Terms {
  float gain;      // x = gain (A + P)
  float offset;    // d loss / d (A + P) = 2^(x + offset)
  float d_target;  // d loss / d the label's logit
  float radial;    // sum over the other classes of cosine * d loss / d cosine
};

// The dot products of u, q and the label's w. A row that is not augmented has q = 0.
struct Dots {
  double uu, uw, uq, qw, qq;
};

ANGAUG_INLINE double inverse_norm(double squares) {
  return 1 / sqrt(squares < kMinNorm * kMinNorm ? kMinNorm * kMinNorm : squares);
}

// A vector under the floor is only scaled, so its gradient keeps its radial part.
constexpr float kProjectedBelow = float(0.999 / kMinNorm);
ANGAUG_INLINE bool is_projected(double inverse) { return inverse < kProjectedBelow; }

ANGAUG_INLINE Target make_target(const Margin& margin, const Dots& dots, bool augmented,
                                 bool owned) {
  // The floor bounds r where q cancels u and the sum below is only rounding error.
  const double squares = dots.uu + 2 * dots.uq + dots.qq, least = 1e-12 * (dots.uu + dots.qq);
  const double r = augmented ? inverse_norm(squares < least ? least : squares) : 1.0;
  if (!owned) return {r, 0.0, double(NAN), 0.0};

  const double cosine = r * (dots.uw + dots.qw);
  const bool clamped = fabs(cosine) > kMaxCosine;
  const double inside = clamped ? copysign(kMaxCosine, cosine) : cosine;
  const double sine = sqrt((1 - inside) * (1 + inside));
  // Past pi the cosine is continued so that it keeps falling: (-1)^n cos(a) - 2n.
  double value, fall;
  if (margin.m1 == 1) {  // the sum of two angles needs no trigonometry
    value = inside * margin.cos_m2 - sine * margin.sin_m2;
    fall = sine * margin.cos_m2 + inside * margin.sin_m2;
    if (fall < 0) value = -value - 2, fall = -fall;
  } else {
    const double angle = margin.m1 * acos(inside) + margin.m2;
    const double turns = floor(angle / kPi), rest = angle - turns * kPi;
    value = cos(rest) - 2 * turns, fall = margin.m1 * sin(rest);
  }
  return {r, cosine, margin.scale * (value - margin.m3),
          clamped ? 0.0 : margin.scale * fall / sine};
}

ANGAUG_INLINE float pair_gain(const Margin& margin, const Target& target) {
  return float(margin.scale * kLog2E * target.r);
}

// Sums over no class. The shift is below every logit, and finite so that merging needs no case.
ANGAUG_INLINE Sums no_sums(const Margin& margin) { return {float(-2 * margin.scale), 0.f, 0.f}; }

ANGAUG_INLINE Sums merge(const Sums& a, const Sums& b) {
  if (a.shift == b.shift) return {a.shift, a.total + b.total, a.moment + b.moment};
  const Sums high = a.shift > b.shift ? a : b, low = a.shift > b.shift ? b : a;
  const float down = exp2f(low.shift - high.shift);
  return {high.shift, high.total + down * low.total, high.moment + down * low.moment};
}

// Returns the pair's share of its row's loss, and fills in its terms. The loss is
// softplus(log-sum-exp of the others - the label's logit), which keeps its digits when tiny.
ANGAUG_INLINE double finish_pair(const Margin& margin, const Target& target, const Sums& sums,
                                 double share, Terms& terms) {
  const double gap = (sums.shift + log2(double(sums.total))) * kLn2 - target.logit;
  const double small = exp(-fabs(gap));
  const double loss = (gap > 0 ? gap : 0.0) + log1p(small);
  const double miss = (gap > 0 ? 1.0 : small) / (1 + small);  // 1 - the label's probability
  const double mean_logit = sums.total == 0 ? 0.0 : sums.moment / (sums.total * kLog2E);
  const double offset = log2(share * margin.scale * target.r) - (target.logit + loss) * kLog2E;
  // Rounding the offset scales the other classes' gradients. The label's gets the same factor,
  // since it may nearly cancel them.
  const double weight = share * miss * (1 + (float(offset) - offset) * kLn2);
  terms = {pair_gain(margin, target), float(offset), float(-weight), float(weight * mean_logit)};
  return share * loss;
}

// A pair adds  along * w - inward * (u + q)  to the gradient of u, beside what the matrix product
// brings from the other classes, and  along * (u + q)  to the gradient of the label's w.
struct Pull {
  double along, inward;
};

ANGAUG_INLINE Pull pair_pull(const Target& target, double d_target, double radial, bool augmented) {
  const double d_cosine = d_target * target.slope;
  const double inward = (d_cosine * target.cosine + radial) * target.r * target.r;
  return {d_cosine * target.r, augmented ? inward : 0.0};
}

}  // namespace angaug
