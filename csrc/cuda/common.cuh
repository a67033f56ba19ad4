// Small device helpers. Nothing in csrc/cuda needs more than sm_60, and nothing uses an atomic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels.h"

namespace angaug::cuda {

constexpr int kWarp = 32, kWarps = 8, kThreads = kWarp * kWarps;
// Blocks that a multiprocessor must hold. Left to choose, the compiler spills to fit more.
constexpr int kResident = 3;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }
// For kernels of kThreads that give each warp a task of its own.
__device__ __forceinline__ int64_t warp_task() {
  return int64_t{blockIdx.x} * kWarps + warp_index();
}
__device__ __forceinline__ int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// One instruction. exp2f would add three more to keep denormal results.
__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126.f ? 0.f : exp2f(x);
#endif
}

// Every lane gets the same bits.
template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2)
    value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  __shared__ T sums[kWarps];
  value = warp_sum(value);
  __syncthreads();  // the previous call may still be reading
  if (lane_index() == 0) sums[warp_index()] = value;
  __syncthreads();
  T total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += sums[warp];
  return total;
}

// What turns a column of the matrix product into cosines.
__device__ __forceinline__ float column_scale(const Batch& batch, const Operands& operands,
                                              int64_t j) {
  return operands.centres ? 1.f : batch.inverse_norms[j];
}

}  // namespace angaug::cuda
