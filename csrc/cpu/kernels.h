// The CPU kernels' entry points. One table is compiled per instruction set.
#pragma once

#include "../batch.h"

namespace angaug::cpu {

// `parts` is the number of threads, each of which owns one range of classes.
struct Kernels {
  // `factor` is (D, K), or (K, D) if `transposed`.
  void (*draw)(const float* factor, int64_t width, int64_t rank, bool transposed, float strength,
               int64_t seed, int64_t count, float* draws, int parts);
  // Writes either `sums`, (parts, B, slots), or `logits`, (B, slots, C); the other is null.
  void (*forward)(const Batch&, Sums* sums, float* logits, int parts);
  // Returns the sum of the rows' losses.
  double (*finish)(const Batch&, const Sums* sums, int64_t ranges, float* losses, int parts);
  // A null gradient is not wanted.
  void (*backward)(const Batch&, const Upstream&, float* d_embeddings, float* d_weight, int parts);
};

namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_bf16 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace portable {
extern const Kernels kernels;
}

}  // namespace angaug::cpu
