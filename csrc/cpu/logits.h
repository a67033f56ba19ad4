// The logits of one tile, and their gradient. Both go at the speed of memory.

static void tile_logits(const Batch& batch, const Tile& tile, const float* products,
                        float* logits) {
  for (int64_t row = 0; row < batch.rows; ++row) {
    const int64_t label = batch.labels[row];
    for (int64_t k = 0; k < batch.slots(); ++k) {
      const int64_t pair = row * batch.slots() + k, draw = batch.augmented(row) ? k * kPanel : 0;
      const float factor = float(batch.margin.scale * batch.targets[pair].r);
      float* out = logits + pair * batch.classes;
      prefetch(out + batch.classes + tile.first, tile.classes);
      for (int64_t column = 0; column < tile.classes; column += kPanel) {
        const float* a = products + tile.at(row, column);
        const float* p = first_draw(batch, tile, products, row, column) + draw;
        for (int64_t j = 0; j < kPanel; j += kLanes)
          store(out + tile.first + column + j, factor * (load(a + j) + load(p + j)),
                tile.classes - column - j);
      }
      if (label >= tile.first && label < tile.first + tile.classes)
        out[label] = float(batch.targets[pair].logit);
    }
  }
}

// Writes dA and dP in `gradient`, and adds to each pair's `radial`.
static void tile_logits_backward(const Batch& batch, const Tile& tile, const float* d_logits,
                                 const float* products, float* gradient, float* radial) {
  std::fill_n(gradient, tile.at(0, tile.columns()), 0.f);
  for (int64_t row = 0; row < batch.rows; ++row) {
    const bool augmented = batch.augmented(row);
    for (int64_t k = 0; k < batch.slots(); ++k) {
      const int64_t pair = row * batch.slots() + k;
      const float factor = float(batch.margin.scale * batch.targets[pair].r);
      const float* from = d_logits + pair * batch.classes + tile.first;
      prefetch(from + 2 * batch.classes, tile.classes);
      Vec along = {};
      for (int64_t column = 0; column < tile.classes; column += kPanel)
        for (int64_t j = 0; j < kPanel; j += kLanes) {
          const int64_t own = tile.at(row, column) + j, draw = tile.at(batch.rows + k, column) + j;
          const Vec a = load(products + own);
          const Vec d =
              a == kMasked ? Vec{} : factor * load(from + column + j, tile.classes - column - j);
          store(gradient + own, load(gradient + own) + d);
          if (!augmented) continue;
          store(gradient + draw, load(gradient + draw) + d);
          along += d * (a + load(products + draw));
        }
      radial[pair] += sum_lanes(along, along)[0];
    }
  }
}
