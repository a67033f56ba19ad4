#ifdef __x86_64__
#include "runtime.h"

// The tests set this to AVX2, to run the 16-lane code on CPUs that lack AVX-512.
#ifndef ANGAUG_WIDE_TARGET
#define ANGAUG_WIDE_TARGET "avx512f,avx512dq,avx512vl,avx2,fma"
#define ANGAUG_MASKS
#define ANGAUG_STREAM _mm512_stream_ps
#endif

ANGAUG_TARGET_BEGIN(ANGAUG_WIDE_TARGET)
namespace angaug::cpu::avx512 {
constexpr int kLanes = 16, kBlockRows = 12, kPack = 1;  // 24 accumulators in 32 registers
#include "all.h"
}  // namespace angaug::cpu::avx512
ANGAUG_TARGET_END
#endif
