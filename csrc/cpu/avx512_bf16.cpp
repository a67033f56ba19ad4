#ifdef __x86_64__
#include "runtime.h"

// The tests set this to AVX2, and then the two instructions that need bfloat16 are spelt out.
#ifndef ANGAUG_WIDE_TARGET
#define ANGAUG_WIDE_TARGET "avx512bf16,avx512bw,avx512f,avx512dq,avx512vl,avx2,fma"
#define ANGAUG_MASKS
#define ANGAUG_STREAM _mm512_stream_ps
#define ANGAUG_BFLOAT16
#endif

ANGAUG_TARGET_BEGIN(ANGAUG_WIDE_TARGET)
namespace angaug::cpu::avx512_bf16 {
constexpr int kLanes = 16, kBlockRows = 12, kPack = 2;
#include "all.h"
}  // namespace angaug::cpu::avx512_bf16
ANGAUG_TARGET_END
#endif
