// The backward pair pass: G, the gradient of the products, and each class's radial part.
//
// A block owns 32 classes and a range of rows. A lane owns a class and a warp 16 draws, so P and dP
// stay in registers over all the rows; dA is added over the four warps in shared memory, 16 rows
// at a time. Each range of rows writes a dP of its own, below the others in G, and X repeats the
// draws to match: the product G^T X then adds them up, with no atomic and no further launch.
#pragma once

#include "common.cuh"

namespace angaug::cuda {

constexpr int kBackwardWarps = 4, kBackwardThreads = kBackwardWarps * kWarp;

template <class T, bool kOfLogits>
__global__ void __launch_bounds__(kBackwardThreads, 5)
    pair_backward_kernel(Batch batch, Operands operands, Upstream upstream, T* gradient,
                         float* radial_out) {
  constexpr int kRows = 16, kDraws = 16, kPass = kBackwardWarps * kDraws;
  __shared__ float4 pair_terms[kRows][kPass / 2];  // gain and offset, of two draws each
  __shared__ float a[kRows][kWarp], d_a[kBackwardWarps][kRows][kWarp], factors[kRows];
  __shared__ bool augmented[kRows];
  const int lane = lane_index(), warp = warp_index();
  const unsigned tiles = batch.stride / kWarp;
  const int64_t j = int64_t{blockIdx.x % tiles} * kWarp + lane, copy = blockIdx.x / tiles;
  const int64_t begin = batch.rows * copy / operands.copies;
  const int64_t end = batch.rows * (copy + 1) / operands.copies, slots = batch.slots();
  const bool inside = j < batch.classes;
  const float scale = inside ? column_scale(batch, operands, j) : 0.f;

  float radial = 0.f;
  for (int64_t pass = 0; pass < slots; pass += kPass) {
    const int64_t mine = pass + warp * kDraws;
    float p[kDraws], d_p[kDraws] = {};
#pragma unroll
    for (int n = 0; n < kDraws; ++n) {
      const bool present = inside && mine + n < batch.count;
      p[n] = present ? batch.products[(batch.rows + mine + n) * batch.stride + j] * scale : 0.f;
    }

    for (int64_t first = begin; first < end; first += kRows) {
      const int rows = int(lesser(kRows, end - first));
#pragma unroll
      for (int i = warp; i < kRows; i += kBackwardWarps) {
        if (i >= rows) continue;
        const int64_t row = first + i, k = pass + 2 * lane;
        const Terms absent = {0.f, -INFINITY, 0.f, 0.f};
        const Terms even = k < slots ? batch.terms[row * slots + k] : absent;
        const Terms odd = k + 1 < slots ? batch.terms[row * slots + k + 1] : absent;
        pair_terms[i][lane] = {even.gain, even.offset, odd.gain, odd.offset};
        const bool other = inside && j != batch.labels[row];
        a[i][lane] = other ? batch.products[row * batch.stride + j] * scale : kMasked;
        if (lane == 0) factors[i] = kOfLogits ? 1.f : upstream.of_row(row);
        if (lane == 0) augmented[i] = batch.augmented(row);
      }
      __syncthreads();

      for (int i = 0; i < rows; ++i) {
        const float own = a[i][lane], to_draws = augmented[i] ? factors[i] : 0.f;
        const float4* terms = &pair_terms[i][warp * kDraws / 2];
        float sum = 0.f;
        if (mine < slots && (kOfLogits || augmented[i])) {
#pragma unroll
          for (int n = 0; n < kDraws; ++n) {
            const float4 two = terms[n / 2];
            const float gain = n % 2 ? two.z : two.x, offset = n % 2 ? two.w : two.y;
            float d = 0.f;
            if (!kOfLogits)
              d = fast_exp2(gain * (own + p[n]) + offset);
            else if (own != kMasked && mine + n < slots)
              d = gain * upstream.values[((first + i) * slots + mine + n) * batch.classes + j];
            sum += d;
            d_p[n] += to_draws * d;
          }
        } else if (mine == 0) {
          sum = fast_exp2(terms->x * own + terms->y);
        }
        d_a[warp][i][lane] = sum * factors[i];
      }
      __syncthreads();

      // This thread wrote these entries of `a` and will write the next, so no barrier follows.
      for (int i = warp; i < rows; i += kBackwardWarps) {
        const float sum = (d_a[0][i][lane] + d_a[1][i][lane]) + (d_a[2][i][lane] + d_a[3][i][lane]);
        radial += sum * a[i][lane];
        T* out = gradient + (first + i) * batch.stride + j;
        *out = T(inside ? sum * scale + (pass ? float(*out) : 0.f) : 0.f);
      }
    }

#pragma unroll
    for (int n = 0; n < kDraws; ++n) {
      if (mine + n >= batch.count) continue;
      radial += d_p[n] * p[n];
      gradient[(batch.rows + copy * batch.count + mine + n) * batch.stride + j] = T(d_p[n] * scale);
    }
  }

  __syncthreads();
  a[warp][lane] = radial;
  __syncthreads();
  if (warp == 0)
    radial_out[copy * batch.stride + j] = (a[0][lane] + a[1][lane]) + (a[2][lane] + a[3][lane]);
}

}  // namespace angaug::cuda
