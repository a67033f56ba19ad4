// The pair pass over one tile: every (row, draw, class), with classes along the lanes.
// `products` holds the tile's A above its P, and stays in cache. Nothing of size B * M * C is
// stored for the loss: backward computes each exponential again.

constexpr int kUnroll = 2;  // vectors in flight; 4 spills registers on AVX2
constexpr int kStep = kUnroll * kLanes;
static_assert(kGroup % kStep == 0);

alignas(64) static const float kNoDraw[kTileStride] = {};

ANGAUG_HOT const float* draw_products(const Batch& batch, const float* products, int64_t row,
                                      int64_t k) {
  return batch.augmented(row) ? products + (batch.rows + k) * kTileStride : kNoDraw;
}

static void mask_tile(const Batch& batch, const Tile& tile, float* products) {
  for (int64_t row = 0; row < batch.rows; ++row) {
    float* a = products + row * kTileStride;
    std::fill(a + tile.classes, a + tile.columns, kMasked);
    if (batch.labels[row] >= tile.first && batch.labels[row] < tile.first + tile.classes)
      a[batch.labels[row] - tile.first] = kMasked;
  }
}

static float largest_sum(const float* a, const float* p, int64_t columns) {
  Vec most = splat(kMasked);
  for (int64_t j = 0; j < columns; j += kLanes) most = at_least(load(a + j) + load(p + j), most);
  float largest = most[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = std::max(largest, most[lane]);
  return largest;
}

// Lane 0 of the result is the total, and lane kLanes / 2 the moment less shift * total.
ANGAUG_HOT Vec pair_sums(const Exp2& exp2, const float* a, const float* p, int64_t columns,
                         float gain, float shift) {
  Vec total = {}, moment = {};
  for (int64_t j = 0; j < columns; j += kUnroll * kLanes) {
    Vec x[kUnroll], fraction[kUnroll], power[kUnroll];
    ANGAUG_EACH(u, kUnroll)
      x[u] = gain * (load(a + j + u * kLanes) + load(p + j + u * kLanes)) - shift;
    exp2(x, fraction, power);
    ANGAUG_EACH(u, kUnroll) {
      const Vec term = fraction[u] * power[u];
      total += term;
      moment += term * x[u];
    }
  }
  return sum_lanes(total, moment);
}

static void tile_sums(const Batch& batch, const Tile& tile, const float* products, Sums* sums) {
  const Exp2 exp2(1.f);
  const Margin margin = batch.margin;
  const int64_t columns = tile.columns, slots = batch.slots();
  for (int64_t row = 0; row < batch.rows; ++row) {
    const float *a = products + row * kTileStride, *p = draw_products(batch, products, row, 0);
    const Target* target = batch.targets + row * slots;
    for (Sums *sum = sums + row * slots, *end = sum + batch.pairs(row); sum < end;
         ++sum, ++target, p += kTileStride) {
      const float gain = pair_gain(margin, *target);
      // Up to this scale every term and the sum of 2^27 of them fit a float unshifted, unless a
      // large r has blown rounding error up into a cosine past 1.
      if (__builtin_expect(margin.scale <= 64 && target->r < 1e3, 1)) {
        const Vec both = pair_sums(exp2, a, p, columns, gain, 0.f);
        *sum = {0.f, sum->total + both[0], sum->moment + both[kLanes / 2]};
      } else {
        const float shift = std::max(sum->shift, gain * largest_sum(a, p, columns));
        const Vec both = pair_sums(exp2, a, p, columns, gain, shift);
        *sum = merge(*sum, {shift, both[0], both[kLanes / 2] + shift * both[0]});
      }
    }
  }
}

// Writes dA and adds to dP, which lie in `gradient` as A and P do in `products`.
static void tile_loss_backward(const Batch& batch, const Tile& tile, const Upstream& upstream,
                               const float* products, float* gradient) {
  for (int64_t j = 0; j < tile.columns; j += kStep)
    for (int64_t row = 0; row < batch.rows; ++row) {
      const Exp2 exp2(upstream.of_row(row));
      const Terms* terms = batch.terms + row * batch.slots();
      const float* a = products + row * kTileStride + j;
      Vec d_a[kUnroll] = {}, x[kUnroll], fraction[kUnroll], power[kUnroll];
      if (batch.augmented(row)) {
        const float* p = products + batch.rows * kTileStride + j;
        float* d_p = gradient + batch.rows * kTileStride + j;
        for (const Terms* end = terms + batch.count; terms < end;
             ++terms, p += kTileStride, d_p += kTileStride) {
          ANGAUG_EACH(u, kUnroll)
            x[u] = terms->gain * (load(a + u * kLanes) + load(p + u * kLanes)) + terms->offset;
          exp2(x, fraction, power);
          ANGAUG_EACH(u, kUnroll) {
            d_a[u] += fraction[u] * power[u];
            store(d_p + u * kLanes, load(d_p + u * kLanes) + fraction[u] * power[u]);
          }
        }
      } else {
        ANGAUG_EACH(u, kUnroll) x[u] = terms->gain * load(a + u * kLanes) + terms->offset;
        exp2(x, fraction, power);
        ANGAUG_EACH(u, kUnroll) d_a[u] = fraction[u] * power[u];
      }
      ANGAUG_EACH(u, kUnroll) store(gradient + row * kTileStride + j + u * kLanes, d_a[u]);
    }
}

static void tile_logits(const Batch& batch, const Tile& tile, const float* products,
                        float* logits) {
  for (int64_t row = 0; row < batch.rows; ++row) {
    const float* a = products + row * kTileStride;
    const int64_t label = batch.labels[row];
    for (int64_t k = 0; k < batch.slots(); ++k) {
      const float* p = draw_products(batch, products, row, k);
      const int64_t pair = row * batch.slots() + k;
      const float factor = float(batch.margin.scale * batch.targets[pair].r);
      float* out = logits + pair * batch.classes;
      for (int64_t j = 0; j < tile.classes; j += kLanes)
        store(out + tile.first + j, factor * (load(a + j) + load(p + j)), tile.classes - j);
      if (label >= tile.first && label < tile.first + tile.classes)
        out[label] = float(batch.targets[pair].logit);
    }
  }
}

// Adds to dA and dP in `gradient`, and to each pair's `radial`.
static void tile_logits_backward(const Batch& batch, const Tile& tile, const float* d_logits,
                                 const float* products, float* gradient, float* radial) {
  for (int64_t row = 0; row < batch.rows; ++row) {
    const float* a = products + row * kTileStride;
    float* d_a = gradient + row * kTileStride;
    const bool augmented = batch.augmented(row);
    for (int64_t k = 0; k < batch.slots(); ++k) {
      const int64_t pair = row * batch.slots() + k, draw = (batch.rows + k) * kTileStride;
      const float factor = float(batch.margin.scale * batch.targets[pair].r);
      const float* from = d_logits + pair * batch.classes + tile.first;
      prefetch(from + 2 * batch.classes, tile.classes);
      Vec along = {};
      for (int64_t j = 0; j < tile.classes; j += kLanes) {
        const Vec d = load(a + j) == kMasked ? Vec{} : factor * load(from + j, tile.classes - j);
        store(d_a + j, load(d_a + j) + d);
        if (!augmented) continue;
        store(gradient + draw + j, load(gradient + draw + j) + d);
        along += d * (load(a + j) + load(products + draw + j));
      }
      radial[pair] += sum_lanes(along, along)[0];
    }
  }
}
