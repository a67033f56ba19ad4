// A vector of kLanes floats. Like its neighbours, this file is included once per instruction set,
// inside that set's namespace.

#define ANGAUG_INLINED __attribute__((always_inline))
#define ANGAUG_APART static __attribute__((noinline))
#define ANGAUG_HOT static inline ANGAUG_INLINED
// An unrolled loop, so that arrays indexed by it live in registers.
#define ANGAUG_EACH(index, count) \
  ANGAUG_PRAGMA(GCC unroll 32) for (int index = 0; index < (count); ++index)

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Word __attribute__((may_alias));
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

ANGAUG_HOT Vec splat(float value) { return value - Vec{}; }
ANGAUG_HOT Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
ANGAUG_HOT void store(float* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }

// These touch only the first `left` floats, if that is less than a vector.
ANGAUG_HOT Vec load(const float* from, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
#ifdef ANGAUG_MASKS
  return left > 0 ? Vec(_mm512_maskz_loadu_ps((1 << left) - 1, from)) : Vec{};
#else
  float part[kLanes] = {};
  if (left > 0) std::memcpy(part, from, left * sizeof(float));
  return load(part);
#endif
}

ANGAUG_HOT void store(float* to, Vec value, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, value);
#ifdef ANGAUG_MASKS
  if (left > 0) _mm512_mask_storeu_ps(to, (1 << left) - 1, value);
#else
  float part[kLanes];
  store(part, value);
  if (left > 0) std::memcpy(to, part, left * sizeof(float));
#endif
}

// A store to an aligned vector that bypasses the caches. Other threads see it after end_streaming.
#ifdef ANGAUG_STREAM
ANGAUG_HOT void stream(float* to, Vec value) { ANGAUG_STREAM(to, value); }
ANGAUG_HOT void end_streaming() { _mm_sfence(); }
#else
ANGAUG_HOT void stream(float* to, Vec value) { store(to, value); }
ANGAUG_HOT void end_streaming() {}
#endif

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

// kExp2Unit * fraction(kSlope * f + kCentre) is 2^f on [-1/2, 1/2]. Its relative error, 2.7e-6, is
// less than rounding a logit of 64 to float causes. As squares, the quartic is three steps deep.
// Beside bfloat16 products a quadratic serves: its 1.9e-3 is half of what rounding to that causes.
constexpr float kExp2Unit = kPack == 1 ? 0.663824454f : 2.00871903f;
constexpr float kSlope = 90855 * 0x1p-18f, kCentre = 259 * 0x1p-9f;

ANGAUG_HOT Vec fraction(Vec h) {
  if constexpr (kPack == 2) return h * h + 0.242092622f;
  const Vec square = h * h + 0.738769936f;
  return square * square + (h + 0.0112061443f);
}

struct Gain {
  float plain, sloped;  // the second is kSlope times the first
};

// 2^(gain * x) / kExp2Unit, where gain * x is within +-115.
ANGAUG_HOT Vec bounded_exp2(Vec x, Gain gain) {
  // Adding this leaves n = round(gain * x) in the low bits. It is chosen so that `folded` is exact,
  // which lets one fused multiply-add find kCentre - kSlope * n.
  constexpr float rounder = 24699 * 512, folded = double(kSlope) * rounder + kCentre;
  static_assert(folded == double(kSlope) * rounder + kCentre);
  const Vec whole = gain.plain * x + rounder;
  Vec rest = kCentre - kSlope * (whole - rounder);
  if constexpr (kLanes > 4)  // the baseline may have no such instruction
    ANGAUG_EACH(lane, kLanes) rest[lane] = __builtin_fmaf(whole[lane], -kSlope, folded);
  return Vec(Bits(fraction(gain.sloped * x + rest)) + (Bits(whole) << 23));
}

// 2^x / kExp2Unit for any x up to 115, and exactly 0 from -127 down.
ANGAUG_HOT Vec any_exp2(Vec x) {
  constexpr float rounder = 0x1.8p23f + 127;  // and the exponent's bias
  x = at_least(x, splat(-127.f));
  const Vec whole = x + rounder;
  return fraction(kSlope * (x - (whole - rounder)) + kCentre) * Vec(Bits(whole) << 23);
}
