// Everything that comes before the matrix product, in one launch. Each warp has one task:
// the targets of kTargetDraws pairs of a row, one row of X, or one class's norm.
#pragma once

#include "common.cuh"

namespace angaug::cuda {

constexpr int kTargetDraws = 4;

struct PrepareTasks {
  int64_t targets, features, classes;

  ANGAUG_INLINE PrepareTasks(const Batch& batch, const Operands& operands)
      : targets(batch.rows * ceil_div(batch.slots(), kTargetDraws)),
        features(batch.rows + operands.copies * batch.count),
        classes(batch.stride) {}
};

// The host takes C as the sign, and waits for the device before it reads the label.
__device__ __forceinline__ void report_bad_label(const Batch& batch, volatile int64_t* report) {
  for (int64_t first = 0; first < batch.rows; first += kWarp) {
    const int64_t row = first + lane_index();
    const unsigned bad = __ballot_sync(kAllLanes, row < batch.rows && !batch.owns(row));
    if (!bad) continue;
    if (lane_index() == __ffs(bad) - 1) {
      report[0] = batch.labels[row];
      report[1] = batch.classes;
    }
    return;
  }
}

__device__ __forceinline__ void prepare_targets(const Batch& batch, int64_t row, int64_t first) {
  const bool augmented = batch.augmented(row), owned = batch.owns(row);
  const float* embedding = batch.embeddings + row * batch.width;
  const float* centre = batch.weight + (owned ? batch.labels[row] : 0) * batch.width;
  double xx = 0, xw = 0, ww = 0, xq[kTargetDraws] = {}, qw[kTargetDraws] = {},
         qq[kTargetDraws] = {};
#pragma unroll 2
  for (int64_t d = lane_index(); d < batch.width; d += kWarp) {
    const double x = embedding[d], w = centre[d];
    xx += x * x, xw += x * w, ww += w * w;
    if (!augmented) continue;
#pragma unroll
    for (int n = 0; n < kTargetDraws; ++n) {
      const double q = batch.draws[lesser(first + n, batch.count - 1) * batch.width + d];
      xq[n] += x * q, qw[n] += q * w, qq[n] += q * q;
    }
  }
  xx = warp_sum(xx);
  const double to_u = inverse_norm(xx), to_w = inverse_norm(warp_sum(ww));
  Dots dots = {xx * to_u * to_u, warp_sum(xw) * to_u * to_w, 0, 0, 0};
  if (augmented) {
#pragma unroll
    for (int n = 0; n < kTargetDraws; ++n) {
      const double sums[3] = {warp_sum(xq[n]), warp_sum(qw[n]), warp_sum(qq[n])};
      if (n == lane_index()) dots.uq = sums[0] * to_u, dots.qw = sums[1] * to_w, dots.qq = sums[2];
    }
  }
  const int64_t k = first + lane_index();
  if (lane_index() < kTargetDraws && k < batch.slots())
    batch.targets[row * batch.slots() + k] = make_target(batch.margin, dots, augmented, owned);
}

// In the type of `Sum`: an embedding's squares may overflow float, and the classes are too many
// for double on cards that are slow at it.
template <class Sum>
__device__ __forceinline__ float warp_inverse_norm(const float* vector, int64_t width) {
  Sum squares = 0;
#pragma unroll 8
  for (int64_t d = lane_index(); d < width; d += kWarp) squares += Sum(vector[d]) * vector[d];
  return float(inverse_norm(warp_sum(squares)));
}

template <class T>
__device__ __forceinline__ void write_scaled(const float* vector, float scale, int64_t width,
                                             T* out) {
#pragma unroll 8
  for (int64_t d = lane_index(); d < width; d += kWarp)
    out[d] = T(vector ? vector[d] * scale : 0.f);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    prepare_kernel(Batch batch, Operands operands, int64_t* report) {
  const PrepareTasks tasks(batch, operands);
  const int64_t width = batch.width, task = warp_task();
  const int64_t feature = task - tasks.targets, j = feature - tasks.features;
  if (task == 0 && report) report_bad_label(batch, report);

  if (feature < 0) {
    prepare_targets(batch, task % batch.rows, task / batch.rows * kTargetDraws);
  } else if (j < 0) {
    const bool is_row = feature < batch.rows;
    const float* vector = is_row ? batch.embeddings + feature * width
                                 : batch.draws + (feature - batch.rows) % batch.count * width;
    write_scaled(vector, is_row ? warp_inverse_norm<double>(vector, width) : 1.f, width,
                 static_cast<T*>(operands.features) + feature * width);
  } else if (j < tasks.classes) {
    const float* centre = j < batch.classes ? batch.weight + j * width : nullptr;
    const float inverse = centre ? warp_inverse_norm<float>(centre, width) : 0.f;
    if (lane_index() == 0) batch.inverse_norms[j] = inverse;
    if (operands.centres)
      write_scaled(centre, inverse, width, static_cast<T*>(operands.centres) + j * width);
  }
}

}  // namespace angaug::cuda
