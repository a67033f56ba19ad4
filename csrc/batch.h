// The arguments of the native kernels. Python allocates every array and checks its shape;
// all are contiguous. Mirrors `Batch` and `Saved` in angaug/ops/backend.py.
#pragma once

#include "margin.h"

namespace angaug {

struct Batch {
  int64_t rows, count, classes, width;  // B, M (0 without noise), C, D
  int64_t stride;                       // C, padded to a multiple of 32
  Margin margin;
  const float* embeddings;  // (B, D)
  const float* weight;      // (C, D)
  const int64_t* labels;    // (B)
  const bool* augment;      // (B), or null for every row
  const float* draws;       // (M, D)
  float* products;          // (B + M, stride): A above P
  float* inverse_norms;     // (stride): 1 / |weight_j|
  Target* targets;          // (B, slots)
  Terms* terms;             // (B, slots)

  ANGAUG_INLINE int64_t slots() const { return count ? count : 1; }
  ANGAUG_INLINE bool augmented(int64_t row) const { return count && (!augment || augment[row]); }
  ANGAUG_INLINE int64_t pairs(int64_t row) const { return augmented(row) ? count : 1; }
  ANGAUG_INLINE bool owns(int64_t row) const { return labels[row] >= 0 && labels[row] < classes; }
};

// The gradient that arrives: of the logits if `logits` is set, else of the rows' losses.
struct Upstream {
  const float* values;  // (B, slots, C), or (B), or one value for every row
  bool logits;
  int64_t step;  // 1, or 0 for one value
  float factor;  // 1 / B for a mean

  ANGAUG_INLINE float of_row(int64_t row) const { return values[row * step] * factor; }
};

// The pairs that pull on a row. Of the ranges that share the classes, the one with the label
// applies the loss's radial part for them all.
ANGAUG_INLINE int64_t pulling_pairs(const Batch& batch, const Upstream& upstream, int64_t row) {
  return upstream.logits ? batch.slots() : batch.owns(row) ? batch.pairs(row) : 0;
}

ANGAUG_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ANGAUG_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace angaug
