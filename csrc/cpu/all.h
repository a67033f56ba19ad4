// The whole CPU kernel, included once per instruction set, inside that set's namespace.
// Each file depends on those before it.

// clang-format off
#include "simd.h"
#include "words.h"
#include "blocks.h"
#include "draws.h"
#include "products.h"
#include "pairs.h"
#include "logits.h"
#include "rows.h"
#include "passes.h"
#include "slices.h"
// clang-format on

const Kernels kernels = {draw, forward, finish, backward};
