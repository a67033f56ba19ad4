#pragma once

#include <stdint.h>

struct __nv_bfloat16 {
  uint16_t bits;

  explicit __nv_bfloat16(float value) {
    const auto all = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // to nearest even
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};
