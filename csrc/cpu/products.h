// The three matrix products, a tile of classes at a time. With X the unit embeddings above the
// draws, and G the gradient of the products over |w|:
//
//   products = X W^T / |w|        dU = G W        dW = G^T X - radial * W
//
// The weight's norms and their gradient ride on passes that read W anyway.

constexpr int kPanel = 2 * kLanes;  // columns of one register block
constexpr int kGroup = 32;          // classes are dealt to threads in groups of this many
// Sizes chosen on Zen 3. A tile's rows lie an odd number of cache lines apart, to use every L1 set.
constexpr int kTile = 192, kTileStride = kTile + 16, kChunk = 128;
static_assert(kTile % kGroup == 0 && kTile % kBlockRows == 0 && kGroup % kPanel == 0);

struct Tile {
  int64_t first;    // its first class
  int64_t classes;  // how many it has
  int64_t columns;  // and with padding, a multiple of kGroup
};

using Block = Vec[kBlockRows][2];

// block[m] = sum over k of left[m * RowStep + k * DepthStep] * panel[k]
template <int RowStep, int DepthStep>
ANGAUG_HOT void multiply(Block& block, const float* left, const float* panel, int64_t depth) {
  ANGAUG_EACH(m, kBlockRows) block[m][0] = block[m][1] = Vec{};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, left += DepthStep, panel += kPanel) {
    const Vec low = load(panel), high = load(panel + kLanes);
    ANGAUG_EACH(m, kBlockRows) {
      block[m][0] += left[m * RowStep] * low;
      block[m][1] += left[m * RowStep] * high;
    }
  }
}

ANGAUG_HOT void prefetch(const float* from, int64_t size) {
  for (int64_t at = 0; at < size; at += 16) __builtin_prefetch(from + at, 0, 2);
}

// Writes `classes` rows of the weight as a (D, kPanel) panel, and their inverse norms.
static void transpose_weight(const float* weight, int64_t classes, int64_t width, float* panel,
                             float* inverse_norms) {
  for (int first = 0; first < kPanel; first += kLanes) {
    Vec squares[4] = {};
    for (int64_t d = 0; d < width; d += kLanes) {
      Vec square[kLanes];
      if (first + kLanes <= classes && d + kLanes <= width) {
        ANGAUG_EACH(j, kLanes) square[j] = load(weight + (first + j) * width + d);
      } else {
        ANGAUG_EACH(j, kLanes)
          square[j] =
              first + j < classes ? load(weight + (first + j) * width + d, width - d) : Vec{};
      }
      transpose(square);
      ANGAUG_EACH(j, kLanes) {
        store(panel + (d + j) * kPanel + first, square[j]);
        squares[j % 4] += square[j] * square[j];
      }
    }
    const Vec total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    for (int j = 0; j < kLanes; ++j) inverse_norms[first + j] = float(inverse_norm(total[j]));
  }
}

// `features` is X in blocks of (D, kBlockRows); `panel` is scratch.
static void tile_products(const Batch& batch, const Tile& tile, const float* features,
                          int64_t depth, float* panel, float* products) {
  const int64_t width = batch.width, blocks = ceil_div(depth, kBlockRows);
  const int64_t ahead = round_up(ceil_div(kPanel * width, blocks), 16);
  for (int64_t column = 0; column < tile.columns; column += kPanel) {
    const int64_t first = tile.first + column;
    float* inverse = batch.inverse_norms + first;
    transpose_weight(batch.weight + first * width, batch.classes - first, width, panel, inverse);
    for (int64_t b = 0; b < blocks; ++b) {
      const int64_t next = (first + kPanel) * width + b * ahead;
      if (next + ahead <= batch.classes * width) prefetch(batch.weight + next, ahead);
      Block block;
      multiply<1, kBlockRows>(block, features + b * kBlockRows * width, panel, width);
      float* out = products + b * kBlockRows * kTileStride + column;
      ANGAUG_EACH(m, kBlockRows) {
        store(out + m * kTileStride, block[m][0] * load(inverse));
        store(out + m * kTileStride + kLanes, block[m][1] * load(inverse + kLanes));
      }
    }
  }
}

// Where column d of row `row` lies in a matrix of `rows` rows that is stored panel by panel.
ANGAUG_HOT int64_t in_panels(int64_t row, int64_t d, int64_t rows) {
  return (d / kPanel * rows + row) * kPanel + d % kPanel;
}

// Turns the products' gradient into G, in place, and finds each class's radial part.
static void scale_gradient(const Batch& batch, const Tile& tile, int64_t depth,
                           const float* products, float* gradient, float* radial) {
  for (int64_t column = 0; column < tile.columns; column += kLanes) {
    const Vec inverse = load(batch.inverse_norms + tile.first + column);
    Vec along = {};
    for (int64_t at = column; at < depth * kTileStride; at += kTileStride) {
      const Vec scaled = load(gradient + at) * inverse;
      along += scaled * load(products + at);
      store(gradient + at, scaled);
    }
    for (int j = 0; j < kLanes; ++j)
      radial[column + j] = is_projected(inverse[j]) ? along[j] * inverse[j] : 0.f;
  }
}

// Adds to `d_units` and writes the tile's rows of `d_weight`, each unless null. `features` (X) and
// `d_units` are in panels. `chunk` is scratch for kChunk columns of the tile's weight.
static void tile_gradients(const Batch& batch, const Tile& tile, const float* features,
                           int64_t depth, const float* gradient, const float* radial, float* chunk,
                           float* d_units, float* d_weight) {
  const int64_t width = batch.width, rows = round_up(batch.rows, kBlockRows);
  const float* weight = batch.weight + tile.first * width;
  constexpr int64_t chunk_rows = kTile + 1;  // odd, for the same reason as kTileStride
  for (int64_t start = 0; start < width; start += kChunk) {
    const int64_t size = std::min<int64_t>(kChunk, width - start);
    for (int64_t j = 0; j < tile.classes; ++j)
      for (int64_t d = 0; d < round_up(size, kPanel); d += kLanes)
        store(chunk + in_panels(j, d, chunk_rows), load(weight + j * width + start + d, size - d));

    for (int64_t d = 0; d_units && d < size; d += kPanel)
      for (int64_t row = 0; row < rows; row += kBlockRows) {
        Block block;
        multiply<kTileStride, 1>(block, gradient + row * kTileStride, chunk + d * chunk_rows,
                                 tile.classes);
        float* out = d_units + in_panels(row, start + d, rows);
        ANGAUG_EACH(at, 2 * kBlockRows)
          store(out + at * kLanes, load(out + at * kLanes) + block[at / 2][at % 2]);
      }

    // The next chunk is further along these rows, or at the start of the next tile's.
    const int64_t next = start + kChunk < width ? start + kChunk : kTile * width;
    for (int64_t j = 0; d_weight && j < tile.classes; j += kBlockRows)
      for (int64_t d = 0; d < size; d += kPanel) {
        float* out = d_weight + (tile.first + j) * width + start + d;
        ANGAUG_EACH(m, kBlockRows) {
          prefetch(out + m * width, kPanel);
          prefetch(weight + (j + m) * width + next + d, kPanel);
        }
        Block block;
        multiply<1, kTileStride>(block, gradient + j, features + (start + d) * depth, depth);
        const float* centres = chunk + in_panels(j, d, chunk_rows);
        ANGAUG_EACH(m, kBlockRows) {
          if (j + m >= tile.classes) continue;
          const float* centre = centres + m * kPanel;
          store(out + m * width, block[m][0] - radial[j + m] * load(centre), size - d);
          store(out + m * width + kLanes, block[m][1] - radial[j + m] * load(centre + kLanes),
                size - d - kLanes);
        }
      }
  }
}
