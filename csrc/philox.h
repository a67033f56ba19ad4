// Standard normals from Philox4x32-10 (Salmon et al., 2011) and the Box-Muller transform.
// A value depends on the seed and its position alone, so every back end makes the same draws.
#pragma once

#include "margin.h"

namespace angaug {

// Writes columns 4 * group to 4 * group + 3 of one draw.
ANGAUG_INLINE void four_normals(uint64_t seed, uint32_t draw, uint32_t group, float* out) {
  uint32_t key0 = uint32_t(seed), key1 = uint32_t(seed >> 32);
  uint32_t word[4] = {group, draw, 0, 0};
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * word[0], second = uint64_t{0xCD9E8D57} * word[2];
    word[0] = uint32_t(second >> 32) ^ word[1] ^ key0;
    word[1] = uint32_t(second);
    word[2] = uint32_t(first >> 32) ^ word[3] ^ key1;
    word[3] = uint32_t(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  for (int half = 0; half < 4; half += 2) {
    // 23 bits and a half: exact in float, and never 0 or 1.
    const float radius = sqrtf(-2.f * logf((float(word[half] >> 9) + 0.5f) * 0x1p-23f));
    const float angle = float(2 * kPi) * ((float(word[half + 1] >> 9) + 0.5f) * 0x1p-23f);
    out[half] = radius * cosf(angle);
    out[half + 1] = radius * sinf(angle);
  }
}

}  // namespace angaug
