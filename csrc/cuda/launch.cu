// The grid of each kernel, and its launch.

#include <stdexcept>
#include <type_traits>

#include "draw.cuh"
#include "gradients.cuh"
#include "logits.cuh"
#include "pair_backward.cuh"
#include "pair_sums.cuh"
#include "prepare.cuh"

namespace angaug::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or it would be reported again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// This module links a CUDA runtime of its own, so it cannot count on torch's choice of device.
class OnDevice {
  int before = 0;
  const int device;

 public:
  explicit OnDevice(int device) : device(device) {
    check(cudaGetDevice(&before));
    check(cudaSetDevice(device));
  }
  ~OnDevice() {
    if (before != device) cudaSetDevice(before);
  }
};

template <class... Parameters, class... Arguments>
void launch(Queue queue, void (*kernel)(Parameters...), int64_t blocks, int threads,
            Arguments... arguments) {
  if (blocks > INT32_MAX) throw std::length_error("the batch needs more than 2^31 CUDA blocks");
  const OnDevice guard(queue.device);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls `use` with a null pointer to the operands' type.
template <class Use>
void with_type(const Operands& operands, Use use) {
  if (operands.precision == Precision::kFloat) use(static_cast<float*>(nullptr));
  if (operands.precision == Precision::kHalf) use(static_cast<__half*>(nullptr));
  if (operands.precision == Precision::kBfloat) use(static_cast<__nv_bfloat16*>(nullptr));
}

}  // namespace

std::string obstacle(int device) try {
  const OnDevice guard(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, finish_kernel));
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

void draw(Queue queue, const float* factor, int64_t width, int64_t rank, int64_t row_stride,
          int64_t column_stride, const float* strength, const int64_t* seed, int64_t count,
          float* draws) {
  launch(queue, draw_kernel, ceil_div(width, kWarp) * ceil_div(count, kWarps), kThreads, factor,
         width, rank, row_stride, column_stride, strength, seed, count, draws);
}

void prepare(Queue queue, const Batch& batch, const Operands& operands, int64_t* report) {
  const PrepareTasks tasks(batch, operands);
  const int64_t blocks = ceil_div(tasks.targets + tasks.features + tasks.classes, kWarps);
  with_type(operands, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    launch(queue, prepare_kernel<T>, blocks, kThreads, batch, operands, report);
  });
}

void pair_sums(Queue queue, const Batch& batch, const Operands& operands, int64_t span,
               Sums* sums) {
  if (span % kSumsTile) throw std::invalid_argument("span must be a whole number of tiles");
  const int64_t blocks =
      ceil_div(batch.classes, span) * ceil_div(batch.slots(), kWarp) * ceil_div(batch.rows, kWarps);
  launch(queue, pair_sums_kernel, blocks, kThreads, batch, operands, span, sums);
}

void finish(Queue queue, const Batch& batch, const Sums* sums, int64_t ranges, float* losses) {
  launch(queue, finish_kernel, batch.rows, kThreads, batch, sums, ranges, losses);
}

void logits(Queue queue, const Batch& batch, const Operands& operands, bool whole, float* logits) {
  launch(queue, logits_kernel, batch.rows * ceil_div(batch.classes, kThreads), kThreads, batch,
         operands, whole, logits);
}

void logit_terms(Queue queue, const Batch& batch, const Operands& operands,
                 const Upstream& upstream) {
  launch(queue, logit_terms_kernel, batch.rows * batch.slots(), kThreads, batch, operands,
         upstream);
}

void pair_backward(Queue queue, const Batch& batch, const Operands& operands,
                   const Upstream& upstream, void* gradient, float* radial) {
  with_type(operands, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    auto* kernel = pair_backward_kernel<T, false>;
    if (upstream.logits) kernel = pair_backward_kernel<T, true>;
    launch(queue, kernel, batch.stride / kWarp * operands.copies, kBackwardThreads, batch, operands,
           upstream, static_cast<T*>(gradient), radial);
  });
}

void row_backward(Queue queue, const Batch& batch, const Upstream& upstream, double* scratch,
                  float* d_embeddings, float* d_centres) {
  launch(queue, row_backward_kernel, batch.rows, kThreads, batch, upstream, scratch, d_embeddings,
         d_centres);
}

void class_backward(Queue queue, const Batch& batch, const Operands& operands, const float* radial,
                    const float* d_centres, float* d_weight) {
  launch(queue, class_backward_kernel, ceil_div(batch.classes, kWarps), kThreads, batch, operands,
         radial, d_centres, d_weight);
}

}  // namespace angaug::cuda
