// The CUDA kernels' entry points: one launch each, on the given stream, with no allocation and no
// wait. angaug/ops/gpu.py puts them in order and does the matrix products between them.
#pragma once

#include <string>

#include "../batch.h"

namespace angaug::cuda {

struct Queue {
  int device;
  void* stream;
};

enum class Precision { kFloat, kHalf, kBfloat };

// The matrix products' inputs, in `precision`.
struct Operands {
  Precision precision;
  void* features;  // X, (B + copies * M, D): the unit embeddings, then the draws `copies` times
  void* centres;  // (stride, D) unit centres in half precision; null where the weight itself serves
  int64_t copies;  // the ranges of rows that backward is split into
};

// Why the kernels cannot run on this device, or nothing.
std::string obstacle(int device);

void draw(Queue, const float* factor, int64_t width, int64_t rank, int64_t row_stride,
          int64_t column_stride, const float* strength, const int64_t* seed, int64_t count,
          float* draws);
// `report`, unless null, is host memory that gets a label which is out of range, and then C.
void prepare(Queue, const Batch&, const Operands&, int64_t* report);
void pair_sums(Queue, const Batch&, const Operands&, int64_t span, Sums* sums);
void finish(Queue, const Batch&, const Sums* sums, int64_t ranges, float* losses);
void logits(Queue, const Batch&, const Operands&, bool whole, float* logits);
void logit_terms(Queue, const Batch&, const Operands&, const Upstream&);
void pair_backward(Queue, const Batch&, const Operands&, const Upstream&, void* gradient,
                   float* radial);
void row_backward(Queue, const Batch&, const Upstream&, double* scratch, float* d_embeddings,
                  float* d_centres);
void class_backward(Queue, const Batch&, const Operands&, const float* radial,
                    const float* d_centres, float* d_weight);

}  // namespace angaug::cuda
