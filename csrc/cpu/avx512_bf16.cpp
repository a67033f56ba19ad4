#ifdef __x86_64__
#include <immintrin.h>

#include "runtime.h"

// The tests set this to AVX2, and then the one instruction that needs bfloat16 is spelt out.
#ifndef ANGAUG_WIDE_TARGET
#define ANGAUG_WIDE_TARGET "avx512bf16,avx512bw,avx512f,avx512dq,avx512vl,avx2,fma"
#define ANGAUG_BFLOAT16_DOT(sum, a, b) Vec(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)))
#endif

ANGAUG_TARGET_BEGIN(ANGAUG_WIDE_TARGET)
namespace angaug::cpu::avx512_bf16 {
constexpr int kLanes = 16, kBlockRows = 12, kPack = 2;
#include "all.h"
}  // namespace angaug::cpu::avx512_bf16
ANGAUG_TARGET_END
#endif
