// A vector of kLanes floats. Like its neighbours, this file is included once per instruction set,
// inside that set's namespace.

#define ANGAUG_HOT static inline __attribute__((always_inline))
// An unrolled loop, so that arrays indexed by it live in registers.
#define ANGAUG_EACH(index, count) \
  ANGAUG_PRAGMA(GCC unroll 32) for (int index = 0; index < (count); ++index)

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

ANGAUG_HOT Vec splat(float value) { return value - Vec{}; }
ANGAUG_HOT Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
ANGAUG_HOT void store(float* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }

// These touch only the first `left` floats, if that is less than a vector.
ANGAUG_HOT Vec load(const float* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
  float part[kLanes] = {};
  if (left > 0) std::memcpy(part, from, left * sizeof(float));
  return load(part);
}

ANGAUG_HOT void store(float* to, Vec value, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, value);
  float part[kLanes];
  store(part, value);
  if (left > 0) std::memcpy(to, part, left * sizeof(float));
}

// A NaN in `value` is kept.
ANGAUG_HOT Vec at_least(Vec value, Vec least) { return least > value ? least : value; }

// Swaps the odd runs of Run lanes in `a` with the even runs in `b`.
template <int Run, int... Lane>
ANGAUG_HOT void exchange(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec first = a, second = b;
#ifdef __clang__
  a = __builtin_shufflevector(first, second, (Lane & Run ? kLanes + Lane - Run : Lane)...);
  b = __builtin_shufflevector(first, second, (Lane & Run ? kLanes + Lane : Lane + Run)...);
#else
  a = __builtin_shuffle(first, second, Bits{(Lane & Run ? kLanes + Lane - Run : Lane)...});
  b = __builtin_shuffle(first, second, Bits{(Lane & Run ? kLanes + Lane : Lane + Run)...});
#endif
}

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int Run = kLanes / 2>
ANGAUG_HOT void transpose(Vec (&square)[kLanes]) {
  ANGAUG_EACH(row, kLanes)
    if (!(row & Run)) exchange<Run>(square[row], square[row | Run], Lanes{});
  if constexpr (Run > 1) transpose<Run / 2>(square);
}

// The sum of a's lanes in lane 0, and of b's in lane kLanes / 2.
template <int Run = kLanes / 2>
ANGAUG_HOT Vec sum_lanes(Vec a, Vec b) {
  exchange<Run>(a, b, Lanes{});
  a += b;
  if constexpr (Run > 1) return sum_lanes<Run / 2>(a, a);
  return a;
}

// factor * 2^x, for N vectors at once: one alone would wait on each of its steps.
// The relative error is 2.6e-6, less than rounding a logit of 64 to float causes.
class Exp2 {
  Vec c0, c1, c2, c3, c4, least;

 public:
  explicit Exp2(float factor)
      : c0(splat(factor * 0.999999261f)),
        c1(splat(factor * 0.693121815f)),
        c2(splat(factor * 0.240247448f)),
        c3(splat(factor * 0.0559178601f)),
        c4(splat(factor * 0.00957010256f)) {
    // Gives exactly 0. Volatile, because gcc makes a maximum with a constant two instructions.
    static const volatile float lowest = -127.f;
    least = splat(lowest);
  }

  // The result is fraction * power, which the caller fuses into its sums. x, at most 127, comes
  // back raised to at least -127.
  template <int N>
  __attribute__((always_inline)) void operator()(Vec (&x)[N], Vec (&fraction)[N],
                                                 Vec (&power)[N]) const {
    constexpr float rounder = 0x1.8p23f + 127;  // leaves round(x) + the bias in the low bits
    Vec f[N];
    ANGAUG_EACH(n, N) x[n] = at_least(x[n], least);
    ANGAUG_EACH(n, N) power[n] = x[n] + rounder;
    ANGAUG_EACH(n, N) f[n] = x[n] - (power[n] - rounder);
    ANGAUG_EACH(n, N) fraction[n] = c4 * f[n] + c3;
    ANGAUG_EACH(n, N) fraction[n] = fraction[n] * f[n] + c2;
    ANGAUG_EACH(n, N) fraction[n] = fraction[n] * f[n] + c1;
    ANGAUG_EACH(n, N) fraction[n] = fraction[n] * f[n] + c0;
    ANGAUG_EACH(n, N) power[n] = Vec(Bits(power[n]) << 23);
  }
};
