// Q = sqrt(strength) Z F^T, with the normals Z made in shared memory.
// A block owns kWarps draws by 32 columns of Q, and a thread one value. The product is in float
// whatever torch's TF32 setting is, so that a seed gives the CPU's draws.
#pragma once

#include "../philox.h"
#include "common.cuh"

namespace angaug::cuda {

__global__ void __launch_bounds__(kThreads, kResident)
    draw_kernel(const float* factor, int64_t width, int64_t rank, int64_t row_stride,
                int64_t column_stride, const float* strength, const int64_t* seed, int64_t count,
                float* draws) {
  constexpr int kDepth = 4 * kWarp;
  __shared__ float normals[kWarps][kDepth], tile[kWarp][kDepth + 1];
  const int lane = lane_index(), warp = warp_index();
  const int64_t tiles = ceil_div(width, kWarp);
  const int64_t first = blockIdx.x % tiles * kWarp, k = blockIdx.x / tiles * kWarps + warp;
  const bool by_columns = row_stride == 1;  // as a Cholesky factor comes

  float sum = 0.f;
  for (int64_t start = 0; start < rank; start += kDepth) {
    four_normals(uint64_t(*seed), uint32_t(k), uint32_t(start / 4 + lane),
                 &normals[warp][4 * lane]);
#pragma unroll 4
    for (int at = threadIdx.x; at < kWarp * kDepth; at += kThreads) {
      const int d = by_columns ? at % kWarp : at / kDepth,
                c = by_columns ? at / kWarp : at % kDepth;
      const bool inside = first + d < width && start + c < rank;
      tile[d][c] = inside ? factor[(first + d) * row_stride + (start + c) * column_stride] : 0.f;
    }
    __syncthreads();
#pragma unroll 16
    for (int c = 0; c < kDepth; ++c) sum += normals[warp][c] * tile[lane][c];
    __syncthreads();
  }
  if (k < count && first + lane < width) draws[k * width + first + lane] = sum * sqrtf(*strength);
}

}  // namespace angaug::cuda
