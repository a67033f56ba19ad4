// What follows backward's matrix products: the label's class, and both normalisations.
#pragma once

#include "common.cuh"

namespace angaug::cuda {

// A block owns a row, and a thread some of its columns, in double. `d_embeddings`, unless null,
// arrives holding G W and leaves as the gradient. `scratch` is (B, 2, D).
__global__ void __launch_bounds__(kThreads, kResident)
    row_backward_kernel(Batch batch, Upstream upstream, double* scratch, float* d_embeddings,
                        float* d_centres) {
  __shared__ Pull pulls[kThreads];
  const int64_t row = blockIdx.x, width = batch.width, pairs = pulling_pairs(batch, upstream, row);
  const bool augmented = batch.augmented(row), owned = batch.owns(row);
  const float* x = batch.embeddings + row * width;
  const float* w = batch.weight + (owned ? batch.labels[row] : 0) * width;
  double *d_u = scratch + 2 * row * width, *d_w = d_u + width;

  double xx = 0, ww = 0;
  for (int64_t d = threadIdx.x; d < width; d += kThreads) {
    xx += double(x[d]) * x[d], ww += double(w[d]) * w[d];
    d_u[d] = d_embeddings ? d_embeddings[row * width + d] : 0.f;
    d_w[d] = 0;
  }
  const double to_u = inverse_norm(block_sum(xx)), to_w = inverse_norm(block_sum(ww));

  const double factor = upstream.logits ? 1.f : upstream.of_row(row);
  double along = 0, inward = 0;
  for (int64_t first = 0; first < pairs; first += kThreads) {
    const int size = int(lesser(kThreads, pairs - first));
    if (int(threadIdx.x) < size) {
      const int64_t pair = row * batch.slots() + first + threadIdx.x;
      const Terms terms = batch.terms[pair];
      const Pull pull =
          pair_pull(batch.targets[pair], factor * terms.d_target, factor * terms.radial, augmented);
      pulls[threadIdx.x] = pull;
      along += pull.along, inward += pull.inward;
    }
    __syncthreads();
    for (int64_t d = augmented ? threadIdx.x : width; d < width; d += kThreads) {
      double of_u = 0, of_w = 0;
#pragma unroll 8
      for (int n = 0; n < size; ++n) {
        const double q = batch.draws[(first + n) * width + d];
        of_u += pulls[n].inward * q, of_w += pulls[n].along * q;
      }
      d_u[d] -= of_u, d_w[d] += of_w;
    }
    __syncthreads();
  }
  along = block_sum(along), inward = block_sum(inward);

  double on_u = 0, on_w = 0;
  for (int64_t d = threadIdx.x; d < width; d += kThreads) {
    const double unit = x[d] * to_u, centre = owned ? w[d] * to_w : 0.0;
    d_u[d] += along * centre - inward * unit, d_w[d] += along * unit;
    on_u += d_u[d] * unit, on_w += d_w[d] * centre;
  }
  on_u = block_sum(is_projected(to_u) ? on_u : 0.0) * to_u;
  on_w = block_sum(is_projected(to_w) ? on_w : 0.0) * to_w;
  for (int64_t d = threadIdx.x; d < width; d += kThreads) {
    if (d_embeddings) d_embeddings[row * width + d] = float((d_u[d] - on_u * x[d]) * to_u);
    d_centres[row * width + d] = float((d_w[d] - on_w * w[d]) * to_w);
  }
}

// A warp owns a class. `d_weight` arrives holding G^T X. The rows with this label are added in
// their order, so the result is the same at every run.
__global__ void __launch_bounds__(kThreads, kResident)
    class_backward_kernel(Batch batch, Operands operands, const float* radial,
                          const float* __restrict__ d_centres, float* __restrict__ d_weight) {
  const int64_t j = warp_task(), width = batch.width;
  if (j >= batch.classes) return;
  const float inverse = batch.inverse_norms[j], scale = operands.centres ? inverse : 1.f;
  float along = 0.f;
  for (int64_t copy = 0; copy < operands.copies; ++copy) along += radial[copy * batch.stride + j];
  along = is_projected(inverse) ? along * inverse * inverse : 0.f;

  const float* centre = batch.weight + j * width;
  float* out = d_weight + j * width;
#pragma unroll 8
  for (int64_t d = lane_index(); d < width; d += kWarp) out[d] = out[d] * scale - along * centre[d];

  for (int64_t first = 0; first < batch.rows; first += kWarp) {
    const int64_t row = first + lane_index();
    unsigned matches = __ballot_sync(kAllLanes, row < batch.rows && batch.labels[row] == j);
    for (; matches; matches &= matches - 1) {
      const float* part = d_centres + (first + __ffs(matches) - 1) * width;
      for (int64_t d = lane_index(); d < width; d += kWarp) out[d] += part[d];
    }
  }
}

}  // namespace angaug::cuda
