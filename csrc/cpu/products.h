// The three matrix products, a tile of classes at a time. With X the unit embeddings above the
// draws, and G the gradient of the products over |w|:
//
//   products = X W^T / |w|        dU = G W        dW = G^T X - radial * W
//
// The weight's norms and their gradient ride on passes that read W anyway.

// Classes in a tile, chosen on Zen 3 and Zen 5.
constexpr int kForwardTile = 384, kBackwardTile = 64;

// Its products and their gradient are stored as panels of `depth` rows: A above P.
struct Tile {
  int64_t first;    // its first class
  int64_t classes;  // how many it has
  int64_t depth;    // the rows of X

  int64_t columns() const { return round_up(classes, kPanel); }
  // Of row `row` in the panel that starts at `column`.
  int64_t at(int64_t row, int64_t column) const { return column * depth + row * kPanel; }
};

// `features` is X as operands of (D, kBlockRows), one for each block of rows. `panel` is scratch.
static void tile_products(const Batch& batch, const Tile& tile, const float* features, float* panel,
                          float* products) {
  const int64_t width = batch.width, words = ceil_div(width, kPack), depth = tile.depth;
  const int64_t ahead = round_up(ceil_div(kPanel * width, ceil_div(depth, kBlockRows)), 16);
  for (int64_t column = 0; column < tile.classes; column += kPanel) {
    const int64_t first = tile.first + column;
    float *inverse = batch.inverse_norms + first, *out = products + tile.at(0, column);
    transpose_to_panel<kPack>(batch.weight + first * width, batch.classes - first, width, panel,
                              inverse);
    for (int j = 0; j < kPanel; ++j) inverse[j] = inverse_norm(inverse[j]);
    int64_t next = (first + kPanel) * width;
    in_blocks(depth, [&](int64_t row, auto& block) ANGAUG_INLINED {
      const Ahead more = {batch.weight + next, next + ahead <= batch.classes * width ? ahead : 0};
      if (tile.classes - column <= kLanes)
        multiply<kPack, 1, kBlockRows, 1>(block, features + row * words, panel, words);
      else
        multiply<kPack, 1, kBlockRows>(block, features + row * words, panel, words, more);
      next += ahead;
      ANGAUG_EACH_ROW(m, block) {
        if (row + m >= depth) continue;
        store(out + (row + m) * kPanel, block[m][0] * load(inverse));
        store(out + (row + m) * kPanel + kLanes, block[m][1] * load(inverse + kLanes));
      }
    });
  }
}

// Turns the products' gradient into G, in place, and finds each class's radial part.
static void scale_gradient(const Batch& batch, const Tile& tile, const float* products,
                           float* gradient, float* radial) {
  for (int64_t column = 0; column < tile.classes; column += kPanel) {
    const float* norms = batch.inverse_norms + tile.first + column;
    const Vec inverse[2] = {load(norms), load(norms + kLanes)};
    Vec along[2] = {};
    for (int64_t at = tile.at(0, column); at < tile.at(tile.depth, column); at += kPanel)
      ANGAUG_EACH(u, 2) {
        const Vec scaled = load(gradient + at + u * kLanes) * inverse[u];
        along[u] += scaled * load(products + at + u * kLanes);
        store(gradient + at + u * kLanes, scaled);
      }
    ANGAUG_EACH(u, 2)
      store(radial + column + u * kLanes,
            inverse[u] < kProjectedBelow ? along[u] * inverse[u] : Vec{});
  }
}

constexpr int64_t kCachedFloats = 8 << 20;
constexpr int kCopyRows = panel_rows(kBackwardTile / kPack);

// Writes the tile's rows of `d_weight`, unless that is null. In passing, copies its rows of W into
// operands of kCopyRows rows. `features` and `gradient` are X and G, as operands of their panels.
static void tile_d_weight(const Batch& batch, const Tile& tile, const float* features,
                          const float* gradient, const float* radial, float* copy,
                          float* d_weight) {
  const int64_t width = batch.width, words = ceil_div(tile.depth, kPack), classes = tile.classes;
  const float* weight = batch.weight + tile.first * width;
  float* out = d_weight ? d_weight + tile.first * width : nullptr;
  // A gradient that no cache would keep is written without being read in first, in whole lines.
  const bool streamed =
      out && batch.classes * width > kCachedFloats && width % 16 == 0 && uintptr_t(out) % 64 == 0;
  for (int64_t column = 0; column < classes; column += kPanel)
    for (int64_t d = 0; d < width; d += kPanel)
      in_blocks(std::min<int64_t>(kPanel, classes - column), [&](int64_t first,
                                                                 auto& block) ANGAUG_INLINED {
        const int64_t j = column + first, rows = std::size(block);
        // As much of the next panel's rows, in the order of memory.
        const int64_t next = (column + kPanel) * width + (d + first) * kPanel, size = rows * kPanel;
        if (out)
          multiply<kPack, 1, kPanel>(
              block, gradient + column * words + first, features + d * panel_rows(words), words,
              Ahead{weight + next, size}, Ahead{(streamed ? weight : out) + next, size});
        else
          prefetch(weight + next, size);
        const auto finish = [&](auto room, bool past_cache) ANGAUG_INLINED {
          Vec above[2];
          ANGAUG_EACH_ROW(m, block) ANGAUG_EACH(u, 2) {
            const int64_t at = (j + m) * width + d + u * kLanes;
            const Vec centre = load(weight + at, room(m, u));
            if (m % kPack == kPack - 1)
              store(copy + d * kCopyRows + (j / kPack + m / kPack) * kPanel + u * kLanes,
                    kPack == 1 ? centre : zip(above[u], centre));
            above[u] = centre;
            const Vec result = block[m][u] - radial[j + m] * centre;
            if (past_cache)
              stream(out + at, result);
            else if (out)
              store(out + at, result, room(m, u));
          }
        };
        const auto whole = [](int, int) { return kLanes; };
        if (j + rows > classes || d + kPanel > width)
          finish([&](int m, int u) { return j + m < classes ? width - d - u * kLanes : 0; }, false);
        else if (streamed)
          finish(whole, true);
        else
          finish(whole, false);
      });
  if (streamed) end_streaming();
}

static int64_t d_units_rows(const Batch& batch) {
  return panel_rows(round_up(batch.rows, kBlockRows));
}

// Adds to `d_units`, which is in panels. `gradient` is G as an operand of one column.
static void tile_d_units(const Batch& batch, const Tile& tile, const float* gradient,
                         const float* copy, float* d_units) {
  constexpr int words = kPanel / kPack;
  const int64_t step = tile.depth * words, whole = tile.classes / kPanel * kPanel;
  const int64_t rest = ceil_div(tile.classes - whole, kPack);
  for (int64_t d = 0; d < batch.width; d += kPanel) {
    const float* centres = copy + d * kCopyRows;
    in_blocks(batch.rows, [&](int64_t row, auto& block) ANGAUG_INLINED {
      float* out = d_units + d * d_units_rows(batch) + row * kPanel;
      prefetch(out, std::size(block) * kPanel);
      const float* left = gradient + row * words;
      for (int64_t column = 0; column < whole; column += kPanel, left += step)
        multiply<kPack, words, 1>(block, left, centres + column * words, words);
      multiply<kPack, words, 1>(block, left, centres + whole * words, rest);
      ANGAUG_EACH_ROW(m, block)
      ANGAUG_EACH(u, 2)
        store(out + m * kPanel + u * kLanes, load(out + m * kPanel + u * kLanes) + block[m][u]);
    });
  }
}

// Adds to `d_units` and writes the tile's rows of `d_weight`, each unless null. `gradient` has room
// after G for its operands, and `copy` for the tile's weight.
static void tile_gradients(const Batch& batch, const Tile& tile, const float* features,
                           float* gradient, const float* radial, float* copy, float* d_units,
                           float* d_weight) {
  const int64_t size = tile.at(0, tile.columns()), words = ceil_div(tile.depth, kPack);
  float* const spare = gradient + size;
  for (int64_t column = 0; column < tile.classes; column += kPanel)
    operand<kPanel>(gradient + tile.at(0, column), tile.depth, spare + column * words);
  tile_d_weight(batch, tile, features, kPack == 1 ? gradient : spare, radial, copy, d_weight);
  if (d_units) tile_d_units(batch, tile, operand<1>(gradient, size, spare), copy, d_units);
}
