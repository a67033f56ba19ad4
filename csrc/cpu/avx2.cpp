#ifdef __x86_64__
#include "runtime.h"

#define ANGAUG_STREAM _mm256_stream_ps

ANGAUG_TARGET_BEGIN("avx2,fma")
namespace angaug::cpu::avx2 {
constexpr int kLanes = 8, kBlockRows = 6, kPack = 1;  // 12 accumulators in 16 registers
#include "all.h"
}  // namespace angaug::cpu::avx2
ANGAUG_TARGET_END
#endif
