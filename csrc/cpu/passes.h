// Forward and backward. Each thread owns a range of classes and walks it in tiles, so the weight is
// read once a pass, and the products' gradient never leaves the cache.
// Only the products are saved: (B + M) * C floats.

// The rows of X: the draws count only if some row uses them.
static int64_t product_rows(const Batch& batch) {
  for (int64_t row = 0; row < batch.rows; ++row)
    if (batch.augmented(row)) return batch.rows + batch.count;
  return batch.rows;
}

// Calls work(part, tile, the tile's saved products) for every tile.
template <class Work>
static void in_tiles(const Batch& batch, int parts, int64_t size, int64_t depth, Work work) {
  in_parallel(parts, ceil_div(batch.classes, kPanel), [&](int part, int64_t begin, int64_t end) {
    end = std::min(end * kPanel, batch.classes);
    for (int64_t first = begin * kPanel; first < end; first += size)
      work(part, Tile{first, std::min(size, end - first), depth}, batch.products + first * depth);
  });
}

// Writes row `row` of X.
static void feature(const Batch& batch, const Row* measured, int64_t row, float* out) {
  const int64_t width = batch.width;
  if (row >= batch.rows)
    return void(std::copy_n(batch.draws + (row - batch.rows) * width, width, out));
  const float *embedding = measured[row].embedding, inverse = measured[row].to_u;
  for (int64_t d = 0; d < width; ++d) out[d] = embedding[d] * inverse;
}

// Measures the rows, and writes the targets and the pairs' gains.
static void find_targets(const Batch& batch, int64_t count, Row* measured, const Pairs& table,
                         int parts) {
  const int64_t width = batch.width, height = round_up(width, kLanes);
  const Scratch<double> draw_squares(count);
  const Scratch<float> draws(round_up(count, kPanel) * height), left(2 * width * kBlockRows, parts);
  in_groups(parts, count, kPanel, [&](int, int64_t first, int64_t size) {
    float rough[kPanel];
    transpose_to_panel(batch.draws + first * width, size, width, draws[0] + first * height, rough);
    for (int64_t k = first; k < first + size; ++k)
      draw_squares[0][k] = dot(batch.draws + k * width, batch.draws + k * width, width);
  });
  in_groups(parts, batch.rows, kRowGroup, [&](int part, int64_t first, int64_t rows) {
    for (int64_t row = first; row < first + rows; ++row) measured[row] = Row(batch, row);
    group_targets(batch, measured, first, rows, draws[0], draw_squares[0], left[part]);
    for (int64_t row = first; row < first + rows; ++row) table.set_gains(batch, row);
  });
}

static void forward_by_classes(const Batch& batch, Sums* sums, float* logits, int parts) {
  const int64_t width = batch.width, words = ceil_div(width, kPack);
  const int64_t depth = product_rows(batch), pairs = batch.rows * batch.slots();
  const Pairs table(batch);
  const Scratch<Row> measured(batch.rows);
  find_targets(batch, depth - batch.rows, measured[0], table, parts);

  const Scratch<float> features(round_up(depth, kBlockRows) * words);
  const Scratch<float> panel(round_up(width, kLanes) * kPanel, parts);
  const Scratch<float> lanes(batch.slots() * (kPanel + 1), parts);
  in_groups(parts, depth, kBlockRows, [&](int part, int64_t first, int64_t rows) {
    float *plain = panel[part], *out = features[0] + first * words;
    float* block = kPack == 1 ? out : plain + kBlockRows * width;
    for (int64_t m = 0; m < rows; ++m) feature(batch, measured[0], first + m, plain + m * width);
    std::fill(plain + rows * width, plain + kBlockRows * width, 0.f);
    interleave(plain, width, block);
    operand<kBlockRows>(block, width, out);
  });

  if (sums) std::fill_n(sums, parts * pairs, no_sums(batch.margin));
  in_tiles(batch, parts, kForwardTile, depth, [&](int part, const Tile& tile, float* products) {
    tile_products(batch, tile, features[0], panel[part], products);
    mask_tile(batch, tile, products);
    if (sums)
      tile_sums(batch, tile, table, products, lanes[part], sums + part * pairs);
    else
      tile_logits(batch, tile, products, logits);
  });
}

static double finish(const Batch& batch, const Sums* sums, int64_t ranges, float* losses,
                     int parts) {
  const int64_t slots = batch.slots();
  in_groups(parts, batch.rows, 1, [&](int, int64_t row, int64_t) {
    const int64_t pairs = batch.pairs(row);
    const double share = 1.0 / pairs;
    double loss = 0;
    for (int64_t pair = row * slots; pair < row * slots + pairs; ++pair) {
      Sums all = sums[pair];
      for (int64_t range = 1; range < ranges; ++range)
        if (const Sums& more = sums[range * batch.rows * slots + pair]; more.total != 0)
          all = merge(all, more);  // an empty range would cost an exponential
      loss += finish_pair(batch.margin, batch.targets[pair], all, share, batch.terms[pair]);
    }
    std::fill(batch.terms + row * slots + pairs, batch.terms + (row + 1) * slots, Terms{});
    losses[row] = float(loss);
  });
  return std::accumulate(losses, losses + batch.rows, 0.0);
}

static void tiles_backward(const Batch& batch, const Upstream& upstream, const Partial& partial,
                           bool rows_wanted, float* d_weight, int parts) {
  const int64_t width = batch.width, columns = round_up(width, kPanel);
  const int64_t depth = product_rows(batch), words = ceil_div(depth, kPack);
  const Pairs table(batch);
  const Scratch<float> features(panel_rows(depth) * columns);
  const Scratch<float> narrow((kPack - 1) * panel_rows(words) * columns);
  const Scratch<float> gradient(kPack * (depth + 1) * kBackwardTile + kBlockRows * kPanel, parts);
  const Scratch<float> copy(kCopyRows * columns, parts);
  in_groups(parts, depth, kBlockRows, [&](int part, int64_t first, int64_t rows) {
    for (int64_t row = first; row < first + rows; ++row) {
      if (row < batch.rows) partial.rows[0][row] = Row(batch, row);
      feature(batch, partial.rows[0], row, copy[part]);
      row_to_panels(copy[part], width, features[0] + row * kPanel, panel_rows(depth));
      if (row >= batch.rows || upstream.logits) continue;
      table.set_gains(batch, row);
      table.set_factors(batch, upstream, row);
    }
  });
  for (int64_t d = 0; d < columns; d += kPanel)
    operand<kPanel>(features[0] + d * panel_rows(depth), depth, narrow[0] + d * panel_rows(words));

  in_tiles(batch, partial.ranges, kBackwardTile, depth,
           [&](int part, const Tile& tile, float* products) {
             if (upstream.logits)
               tile_logits_backward(batch, tile, upstream.values, products, gradient[part],
                                    partial.radials[part]);
             else
               tile_loss_backward(batch, tile, upstream, table, products, gradient[part]);
             float radial[kBackwardTile];
             scale_gradient(batch, tile, products, gradient[part], radial);
             tile_gradients(batch, tile, kPack == 1 ? features[0] : narrow[0], gradient[part],
                            radial, copy[part], rows_wanted ? partial.d_units[part] : nullptr,
                            d_weight);
           });
}

static void backward_by_classes(const Batch& batch, const Upstream& upstream, float* d_embeddings,
                                float* d_weight, int parts) {
  const int64_t width = batch.width, columns = round_up(width, kPanel);
  const int64_t padded = d_units_rows(batch);
  const int64_t pairs = upstream.logits ? batch.rows * batch.slots() : 0;
  const int ranges = int(std::min<int64_t>(parts, ceil_div(batch.classes, kPanel)));
  const Partial partial = {ranges, Scratch<Row>(batch.rows),
                           Scratch<float>(padded * columns, ranges), Scratch<float>(pairs, ranges)};
  const Scratch<float> draws(panel_rows(batch.count) * columns);
  in_parallel(ranges, batch.count, [&](int range, int64_t begin, int64_t end) {
    std::fill_n(partial.d_units[range], padded * columns, 0.f);
    std::fill_n(partial.radials[range], pairs, 0.f);
    for (int64_t k = begin; k < end; ++k)
      row_to_panels(batch.draws + k * width, width, draws[0] + k * kPanel, panel_rows(batch.count));
  });
  tiles_backward(batch, upstream, partial, d_embeddings, d_weight, parts);
  for (int range = 1; range < ranges; ++range)
    for (int64_t pair = 0; pair < pairs; ++pair)
      partial.radials[0][pair] += partial.radials[range][pair];

  // Rows that share a label go to one thread, since they add to one centre's gradient.
  const Scratch<float> space(kBlockRows * (columns + batch.slots()), parts);
  in_parallel(parts, parts, [&](int part, int64_t, int64_t) {
    int64_t rows[kRowGroup];
    int count = 0;
    for (int64_t row = 0; row < batch.rows; ++row) {
      if ((batch.owns(row) ? batch.labels[row] : row) % parts == part) rows[count++] = row;
      if (count < kRowGroup && row + 1 < batch.rows) continue;
      group_backward(batch, upstream, rows, std::exchange(count, 0), draws[0], partial, space[part],
                     d_embeddings, d_weight);
    }
  });
}
