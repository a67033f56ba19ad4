// The forward pair pass, and the merging of its ranges into each row's loss.
//
// A block owns kWarps rows, 32 draws and a range of classes, which it stages 128 at a time in
// shared memory. A warp owns a row and a lane a draw, so the sums stay in registers and the loop
// has no shuffle. Lanes that have no draw, as in a row that is not augmented, share out the
// classes. A multiprocessor issues 8 instructions in the time of one exponential; the loop needs
// about 7.
#pragma once

#include "common.cuh"

namespace angaug::cuda {

constexpr int kSumsTile = 4 * kWarp;

// Four cosines from column j, of which `left` are classes. Padding becomes `absent`.
__device__ __forceinline__ float4 four_products(const float* from, float4 scale, int left,
                                                float absent) {
  if (left <= 0) return {absent, absent, absent, absent};
  const float4 raw = *reinterpret_cast<const float4*>(from);
  return {raw.x * scale.x, left > 1 ? raw.y * scale.y : absent, left > 2 ? raw.z * scale.z : absent,
          left > 3 ? raw.w * scale.w : absent};
}

__global__ void __launch_bounds__(kThreads, kResident)
    pair_sums_kernel(Batch batch, Operands operands, int64_t span, Sums* out) {
  // p's last row is the draw of a row that has none. a's last column is masked throughout.
  __shared__ float4 p[kWarp + 1][kWarp + 1], a[kWarps][kWarp + 1];
  const int lane = lane_index(), warp = warp_index();
  const unsigned ranges = ceil_div(batch.classes, span), groups = ceil_div(batch.slots(), kWarp);
  const int64_t range = blockIdx.x % ranges, first_draw = blockIdx.x / ranges % groups * kWarp;
  const int64_t row = int64_t{blockIdx.x / ranges / groups} * kWarps + warp;
  const int pairs = row < batch.rows ? int(lesser(batch.pairs(row) - first_draw, kWarp)) : 0;
  if (!__syncthreads_or(pairs > 0)) return;

  int across = 1;  // lanes that hold different draws
  while (across < pairs) across *= 2;
  const int k = lane % across, step = kWarp / across;
  const int64_t pair = row * batch.slots() + first_draw + k,
                label = pairs > 0 ? batch.labels[row] : -1;
  const float gain = k < pairs ? pair_gain(batch.margin, batch.targets[pair]) : 1.f;
  const float4* draw = p[k < pairs && batch.augmented(row) ? k : kWarp];
  if (warp == 0) p[kWarp][lane] = p[lane][kWarp] = {0.f, 0.f, 0.f, 0.f};
  if (threadIdx.x == 0) p[kWarp][kWarp] = {0.f, 0.f, 0.f, 0.f};
  if (lane == 0) a[warp][kWarp] = {kMasked, kMasked, kMasked, kMasked};

  Sums sums = no_sums(batch.margin);
  // Columns count from the start of the range, in 32 bits, which keeps the staging short.
  const int64_t start = range * span;
  const int size = int(lesser(span, batch.classes - start));
  const int own = label >= start && label < start + size ? int(label - start) : -1;
  const int draws = int(lesser(batch.count - first_draw, kWarp));
  const float* a_from = batch.products + row * batch.stride + start;
  const float* p_from = batch.products + (batch.rows + first_draw + warp) * batch.stride + start;
  for (int j = 4 * lane; j < size + 4 * lane; j += kSumsTile) {
    float4 scale = {1.f, 1.f, 1.f, 1.f};
    if (!operands.centres && j < size)
      scale = *reinterpret_cast<const float4*>(batch.inverse_norms + start + j);
#pragma unroll
    for (int n = 0; n < kWarp; n += kWarps)
      if (warp + n < draws)
        p[warp + n][lane] = four_products(p_from + n * batch.stride + j, scale, size - j, 0.f);
    if (pairs > 0) a[warp][lane] = four_products(a_from + j, scale, size - j, kMasked);
    if (unsigned(own - j) < 4) reinterpret_cast<float*>(&a[warp][lane])[own - j] = kMasked;
    __syncthreads();

    for (int quad = pairs > 0 ? lane / across : kWarp; quad < kWarp; quad += 2 * step) {
      const int next = quad + step < kWarp ? quad + step : kWarp;
      const float4 a0 = a[warp][quad], p0 = draw[quad], a1 = a[warp][next], p1 = draw[next];
      const float y[8] = {a0.x + p0.x, a0.y + p0.y, a0.z + p0.z, a0.w + p0.w,
                          a1.x + p1.x, a1.y + p1.y, a1.z + p1.z, a1.w + p1.w};
      float top = y[0];
#pragma unroll
      for (int n = 1; n < 8; ++n) top = fmaxf(top, y[n]);
      // The shift moves only when a term would pass 2^32, which after the first few is rare.
      if (gain * top - sums.shift > 32.f) sums = merge(sums, {gain * top, 0.f, 0.f});
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const float term = fast_exp2(gain * y[n] - sums.shift);
        sums.total += term;
        sums.moment += term * y[n];
      }
    }
    __syncthreads();
  }

  sums.moment *= gain;
  for (int offset = across; offset < kWarp; offset *= 2)
    sums = merge(sums, {__shfl_xor_sync(kAllLanes, sums.shift, offset),
                        __shfl_xor_sync(kAllLanes, sums.total, offset),
                        __shfl_xor_sync(kAllLanes, sums.moment, offset)});
  if (lane < pairs) out[range * batch.rows * batch.slots() + pair] = sums;
}

// A block owns a row. Four threads share each pair's ranges.
__global__ void __launch_bounds__(kThreads, kResident)
    finish_kernel(Batch batch, const Sums* sums, int64_t ranges, float* losses) {
  constexpr int kShares = 4, kPairs = kThreads / kShares;
  __shared__ Sums shares[kShares][kPairs];
  const int64_t row = blockIdx.x, slots = batch.slots(), pairs = batch.pairs(row);
  const int column = threadIdx.x % kPairs, share = threadIdx.x / kPairs;
  double loss = 0;
  for (int64_t first = 0; first < slots; first += kPairs) {
    const int64_t k = first + column, pair = row * slots + k;
    Sums all = no_sums(batch.margin);
#pragma unroll 4
    for (int64_t range = k < pairs ? share : ranges; range < ranges; range += kShares)
      all = merge(all, sums[range * batch.rows * slots + pair]);
    shares[share][column] = all;
    __syncthreads();
    if (share == 0 && k < slots) {
      Terms terms = {};
      for (int other = 1; other < kShares; ++other) all = merge(all, shares[other][column]);
      if (k < pairs)
        loss += finish_pair(batch.margin, batch.targets[pair], all, 1.0 / pairs, terms);
      batch.terms[pair] = terms;
    }
    __syncthreads();
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) losses[row] = float(loss);
}

}  // namespace angaug::cuda
