#include "runtime.h"

namespace angaug::cpu::portable {
constexpr int kLanes = 4, kBlockRows = 6, kPack = 1;  // SSE2 or NEON
#include "all.h"
}  // namespace angaug::cpu::portable
