// Forward and backward. Each thread owns a range of classes and walks it in tiles, so the weight is
// read once a pass, and a tile's products and their gradient never leave the cache.
// Only the products are saved: (B + M) * C floats.

#include "simd.h"
// The rest depend on the files before them.
#include "products.h"
#include "pairs.h"
#include "rows.h"

// The rows of X: the draws count only if some row uses them.
static int64_t product_rows(const Batch& batch) {
  for (int64_t row = 0; row < batch.rows; ++row)
    if (batch.augmented(row)) return batch.rows + batch.count;
  return batch.rows;
}

static Tile tile_at(const Batch& batch, int64_t first, int64_t end) {
  const int64_t columns = std::min<int64_t>(kTile, end - first);
  return {first, std::min(columns, batch.classes - first), columns};
}

static void copy_rows(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t j = 0; j < columns; j += kLanes)
      store(to + row * to_stride + j, load(from + row * from_stride + j));
}

// Row `row` of X is `values` times `factor`.
struct Feature {
  const float* values;
  double factor = 1;

  Feature(const Batch& batch, int64_t row)
      : values(row < batch.rows ? batch.embeddings + row * batch.width
                                : batch.draws + (row - batch.rows) * batch.width) {
    if (row < batch.rows) factor = inverse_norm(dot(values, values, batch.width));
  }
  float operator[](int64_t d) const { return float(values[d] * factor); }
};

static void normals(int64_t seed, int64_t count, int64_t width, float* out, int parts) {
  in_parallel(parts, count, [&](int, int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k)
      for (int64_t d = 0; d < width; d += 4) {
        float four[4];
        four_normals(uint64_t(seed), uint32_t(k), uint32_t(d / 4), four);
        std::copy_n(four, std::min<int64_t>(4, width - d), out + k * width + d);
      }
  });
}

static void forward(const Batch& batch, Sums* sums, float* logits, int parts) {
  const int64_t width = batch.width, pairs = batch.rows * batch.slots();
  const int64_t depth = product_rows(batch), padded = round_up(depth, kBlockRows);
  const Scratch<double> draw_squares(batch.count), space(2 * width, parts);
  const Scratch<float> features(padded * width);
  const Scratch<float> panel(round_up(width, kLanes) * kPanel, parts);
  const Scratch<float> products(padded * kTileStride, parts);
  prefer_huge_pages(batch.products, depth * batch.stride);
  if (logits) prefer_huge_pages(logits, pairs * batch.classes);

  for (int64_t k = 0; k < batch.count; ++k)
    draw_squares[0][k] = dot(batch.draws + k * width, batch.draws + k * width, width);
  std::fill(features[0] + (padded - kBlockRows) * width, features[0] + padded * width, 0.f);
  in_parallel(parts, parts, [&](int part, int64_t, int64_t) {
    // Rows are dealt out in turn, since a batch may have its augmented rows together.
    for (int64_t row = part; row < batch.rows; row += parts)
      row_targets(batch, row, Units(batch, row, space[part]), draw_squares[0]);
    for (int64_t first = part * kBlockRows; first < depth; first += parts * kBlockRows)
      for (int64_t m = 0; m < std::min<int64_t>(kBlockRows, depth - first); ++m) {
        const Feature feature(batch, first + m);
        float* out = features[0] + first * width + m;
        for (int64_t d = 0; d < width; ++d) out[d * kBlockRows] = feature[d];
      }
  });

  in_parallel(parts, batch.stride / kGroup, [&](int part, int64_t begin, int64_t end) {
    if (sums) std::fill_n(sums + part * pairs, pairs, no_sums(batch.margin));
    for (int64_t first = begin * kGroup; first < end * kGroup; first += kTile) {
      const Tile tile = tile_at(batch, first, end * kGroup);
      tile_products(batch, tile, features[0], depth, panel[part], products[part]);
      mask_tile(batch, tile, products[part]);
      copy_rows(products[part], kTileStride, batch.products + first, batch.stride, depth,
                tile.columns);
      if (sums)
        tile_sums(batch, tile, products[part], sums + part * pairs);
      else
        tile_logits(batch, tile, products[part], logits);
    }
  });
}

static void finish(const Batch& batch, const Sums* sums, int64_t ranges, float* losses, int parts) {
  const int64_t slots = batch.slots();
  in_parallel(parts, batch.rows, [&](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t pairs = batch.pairs(row);
      double loss = 0;
      for (int64_t pair = row * slots; pair < row * slots + pairs; ++pair) {
        Sums all = sums[pair];
        for (int64_t range = 1; range < ranges; ++range)
          all = merge(all, sums[range * batch.rows * slots + pair]);
        loss += finish_pair(batch.margin, batch.targets[pair], all, 1.0 / pairs, batch.terms[pair]);
      }
      std::fill(batch.terms + row * slots + pairs, batch.terms + (row + 1) * slots, Terms{});
      losses[row] = float(loss);
    }
  });
}

static void backward(const Batch& batch, const Upstream& upstream, float* d_embeddings,
                     float* d_weight, int parts) {
  const int64_t width = batch.width, slots = batch.slots(), columns = round_up(width, kPanel);
  const int64_t depth = product_rows(batch), padded = round_up(depth, kBlockRows);
  const int64_t rows = round_up(batch.rows, kBlockRows);
  const int64_t radials = upstream.logits ? batch.rows * slots : 0;
  const Scratch<float> features(depth * columns), d_centres(batch.rows * width);
  const Scratch<float> products(depth * kTileStride, parts), gradient(padded * kTileStride, parts);
  const Scratch<float> chunk((kTile + 1) * kChunk, parts), d_units(rows * columns, parts);
  const Scratch<float> pair_radial(radials, parts);
  const Scratch<double> space(4 * width + slots, parts);
  if (d_weight) prefer_huge_pages(d_weight, batch.classes * width);

  in_parallel(parts, depth, [&](int, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Feature feature(batch, row);
      for (int64_t d = 0; d < columns; d += kPanel) {
        float* out = features[0] + in_panels(row, d, depth);
        const int64_t size = std::min<int64_t>(kPanel, width - d);
        for (int64_t at = 0; at < size; ++at) out[at] = feature[d + at];
        std::fill(out + size, out + kPanel, 0.f);
      }
    }
  });

  in_parallel(parts, batch.stride / kGroup, [&](int part, int64_t begin, int64_t end) {
    std::fill_n(d_units[part], rows * columns, 0.f);
    std::fill_n(pair_radial[part], radials, 0.f);
    for (int64_t first = begin * kGroup; first < end * kGroup; first += kTile) {
      const Tile tile = tile_at(batch, first, end * kGroup);
      copy_rows(batch.products + first, batch.stride, products[part], kTileStride, depth,
                tile.columns);
      std::fill_n(gradient[part], padded * kTileStride, 0.f);
      if (upstream.logits)
        tile_logits_backward(batch, tile, upstream.values, products[part], gradient[part],
                             pair_radial[part]);
      else
        tile_loss_backward(batch, tile, upstream, products[part], gradient[part]);
      float radial[kTile];
      scale_gradient(batch, tile, depth, products[part], gradient[part], radial);
      tile_gradients(batch, tile, features[0], depth, gradient[part], radial, chunk[part],
                     d_embeddings ? d_units[part] : nullptr, d_weight);
    }
  });

  in_parallel(parts, parts, [&](int part, int64_t, int64_t) {
    double *d_u = space[part] + 2 * width, *d_w = d_u + width, *radial = d_w + width;
    for (int64_t row = part; row < batch.rows; row += parts) {
      std::fill(d_u, radial + slots, 0.0);
      for (int from = 0; from < parts; ++from) {
        for (int64_t d = 0; d < width; d += kPanel) {
          const float* in = d_units[from] + in_panels(row, d, rows);
          for (int64_t at = 0; at < std::min<int64_t>(kPanel, width - d); ++at)
            d_u[d + at] += in[at];
        }
        for (int64_t k = 0; radials && k < slots; ++k)
          radial[k] += pair_radial[from][row * slots + k];
      }
      row_backward(batch, upstream, row, Units(batch, row, space[part]), radial, d_u, d_w,
                   d_embeddings ? d_embeddings + row * width : nullptr, d_centres[0] + row * width);
    }
  });

  // In one thread, since rows may share a label.
  for (int64_t row = 0; d_weight && row < batch.rows; ++row) {
    if (!batch.owns(row)) continue;
    float* out = d_weight + batch.labels[row] * width;
    for (int64_t d = 0; d < width; ++d) out[d] += d_centres[0][row * width + d];
  }
}

const Kernels kernels = {normals, forward, finish, backward};
