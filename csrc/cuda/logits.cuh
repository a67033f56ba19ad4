// margin_logits: writing the B * M * C logits, and reducing their gradient to each pair's terms.
// Both are bound by the traffic of that one array.
#pragma once

#include "common.cuh"

namespace angaug::cuda {

// A block owns a row and kThreads classes. If the weight is `whole`, a label that is not among its
// classes is wrong, and its row is NaN.
__global__ void __launch_bounds__(kThreads, kResident)
    logits_kernel(Batch batch, Operands operands, bool whole, float* logits) {
  __shared__ float factors[kThreads], targets[kThreads];
  const int64_t row = blockIdx.x % unsigned(batch.rows), slots = batch.slots();
  const int64_t j = int64_t{blockIdx.x / unsigned(batch.rows)} * kThreads + threadIdx.x;
  const bool inside = j < batch.classes, augmented = batch.augmented(row);
  const bool is_label = j == batch.labels[row] || (whole && !batch.owns(row));
  const float scale = inside ? column_scale(batch, operands, j) : 0.f;
  const float a = inside ? batch.products[row * batch.stride + j] : 0.f;
  for (int64_t first = 0; first < slots; first += kThreads) {
    const int size = int(lesser(kThreads, slots - first));
    if (int(threadIdx.x) < size) {
      const Target target = batch.targets[row * slots + first + threadIdx.x];
      factors[threadIdx.x] = float(batch.margin.scale * target.r);
      targets[threadIdx.x] = float(target.logit);
    }
    __syncthreads();
#pragma unroll 4
    for (int n = 0; n < (inside ? size : 0); ++n) {
      const float p = augmented ? batch.products[(batch.rows + first + n) * batch.stride + j] : 0.f;
      logits[(row * slots + first + n) * batch.classes + j] =
          is_label ? targets[n] : factors[n] * ((a + p) * scale);
    }
    __syncthreads();
  }
}

// A block owns a pair. Its `gain` is d logit / d (A + P), and it has no offset.
__global__ void __launch_bounds__(kThreads, kResident)
    logit_terms_kernel(Batch batch, Operands operands, Upstream upstream) {
  const int64_t pair = blockIdx.x, row = pair / batch.slots(), label = batch.labels[row];
  const float* d_logits = upstream.values + pair * batch.classes;
  float radial = 0.f;
  if (batch.augmented(row)) {
    const float* a = batch.products + row * batch.stride;
    const float* p = batch.products + (batch.rows + pair % batch.slots()) * batch.stride;
#pragma unroll 4
    for (int64_t j = threadIdx.x; j < batch.classes; j += kThreads)
      radial += j == label ? 0.f : d_logits[j] * ((a[j] + p[j]) * column_scale(batch, operands, j));
    radial = block_sum(radial);
  }
  if (threadIdx.x != 0) return;
  const float factor = float(batch.margin.scale * batch.targets[pair].r);
  batch.terms[pair] = {factor, 0.f, batch.owns(row) ? d_logits[label] : 0.f, factor * radial};
}

}  // namespace angaug::cuda
