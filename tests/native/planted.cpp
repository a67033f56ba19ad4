// Kernels with known faults, which prove that the sanitizers see through the shim.
#include <cuda_runtime.h>

#include <string>
#include <vector>

__global__ void reverse(int* values, bool barrier, int shift) {
  __shared__ int staged[64];
  __syncthreads();
  staged[threadIdx.x] = values[threadIdx.x + shift];
  if (barrier) __syncthreads();
  values[threadIdx.x] = __shfl_xor_sync(~0u, staged[63 - threadIdx.x], 0);
  __syncthreads();
}

int main(int, char** arguments) {
  const std::string fault = arguments[1];
  std::vector<int> values(64);
  values[0] = 7;
  const cudaLaunchConfig_t config = {dim3(1), dim3(64), nullptr};
  cudaLaunchKernelEx(&config, reverse, values.data(), fault != "race", int(fault == "overflow"));
  return values[63] != 7;
}
