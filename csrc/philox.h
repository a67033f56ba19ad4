// Standard normals from Philox4x32-10 (Salmon et al., 2011) and the Box-Muller transform.
// A value depends on the seed and its position alone, so every back end makes the same draws.
// The logarithm and the sine are series, so that a loop over positions vectorises.
#pragma once

#include <string.h>

#include "margin.h"

namespace angaug {

// 23 bits and a half: exact in float, and never 0 or 1.
ANGAUG_INLINE float uniform(uint32_t word) { return (float(int32_t(word >> 9)) + 0.5f) * 0x1p-23f; }

// Of a positive normal float, as 2^exponent times a part between sqrt(1/2) and sqrt(2).
ANGAUG_INLINE float natural_log(float value) {
  int32_t bits;
  memcpy(&bits, &value, 4);
  const int32_t exponent = (bits - 0x3F3504F3) >> 23;
  bits -= exponent * (1 << 23);
  memcpy(&value, &bits, 4);
  const float s = (value - 1) / (value + 1), t = s * s;
  const float series = 2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9))));
  return exponent * float(kLn2) + s * series;
}

ANGAUG_INLINE void box_muller(float first, float second, float* out) {
  const float radius = sqrtf(-2.f * natural_log(first));
  const float x = float(kPi) * (second - 0.5f);  // the angle is 2x + pi
  float sine = 1, cosine = 1;
  ANGAUG_UNROLL
  for (int n = 12; n > 0; n -= 2) {
    sine = 1 - sine * (x * x * (1.f / (n * (n + 1))));
    cosine = 1 - cosine * (x * x * (1.f / (n * (n - 1))));
  }
  sine *= x;
  out[0] = radius * (sine - cosine) * (sine + cosine);
  out[1] = radius * -2 * sine * cosine;
}

// Writes columns 4 * group to 4 * group + 3 of one draw.
ANGAUG_INLINE void four_normals(uint64_t seed, uint32_t draw, uint32_t group, float* out) {
  uint32_t key0 = uint32_t(seed), key1 = uint32_t(seed >> 32);
  uint32_t word[4] = {group, draw, 0, 0};
  ANGAUG_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * word[0], second = uint64_t{0xCD9E8D57} * word[2];
    word[0] = uint32_t(second >> 32) ^ word[1] ^ key0;
    word[1] = uint32_t(second);
    word[2] = uint32_t(first >> 32) ^ word[3] ^ key1;
    word[3] = uint32_t(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  box_muller(uniform(word[0]), uniform(word[1]), out);
  box_muller(uniform(word[2]), uniform(word[3]), out + 2);
}

}  // namespace angaug
