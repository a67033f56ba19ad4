// The pair pass over one tile: every (row, draw, class), with a panel's classes along the lanes.
// Nothing of size B * M * C is stored for the loss: backward computes each exponential again.

alignas(64) static const float kNoDraw[kPanel] = {};

ANGAUG_HOT const float* first_draw(const Batch& batch, const Tile& tile, const float* products,
                                   int64_t row, int64_t column) {
  return batch.augmented(row) ? products + tile.at(batch.rows, column) : kNoDraw;
}

static void mask_tile(const Batch& batch, const Tile& tile, float* products) {
  const auto mask = [&](int64_t row, int64_t j) {
    products[tile.at(row, j - j % kPanel) + j % kPanel] = kMasked;
  };
  for (int64_t row = 0; row < batch.rows; ++row) {
    for (int64_t j = tile.classes; j < tile.columns(); ++j) mask(row, j);
    if (batch.labels[row] >= tile.first && batch.labels[row] < tile.first + tile.classes)
      mask(row, batch.labels[row] - tile.first);
  }
}

ANGAUG_HOT bool has_mask(const Batch& batch, const Tile& tile, int64_t row, int64_t column) {
  return column + kPanel > tile.classes ||
         uint64_t(batch.labels[row]) - uint64_t(tile.first + column) < kPanel;
}

// What the pair pass reads of each pair, laid out once for all tiles.
struct Pairs {
  Scratch<Gain> gains;     // x = gain (A + P)
  Scratch<float> factors;  // for backward: d loss / d (A + P) = factor * the bounded 2^x
  Scratch<bool> bounded;   // of each row: whether its x is

  explicit Pairs(const Batch& batch)
      : gains(batch.rows * batch.slots()),
        factors(batch.rows * batch.slots()),
        bounded(batch.rows) {}

  // Up to a scale of 64, every term and the sum of 2^27 of them fit a float unshifted, unless a
  // large r has blown the products' rounding error up into a cosine well past 1.
  void set_gains(const Batch& batch, int64_t row) const {
    bool fits = batch.margin.scale <= 64;
    for (int64_t pair = row * batch.slots(), end = pair + batch.pairs(row); pair < end; ++pair) {
      const float gain = pair_gain(batch.margin, batch.targets[pair]);
      gains[0][pair] = {gain, kSlope * gain};
      fits &= batch.targets[pair].r < (kPack == 1 ? 1e3 : 8);
    }
    bounded[0][row] = fits;
  }

  void set_factors(const Batch& batch, const Upstream& upstream, int64_t row) const {
    const float unit = upstream.of_row(row) * kExp2Unit;
    for (int64_t pair = row * batch.slots(), end = pair + batch.pairs(row); pair < end; ++pair) {
      factors[0][pair] = unit * exp2f(batch.terms[pair].offset);
      bounded[0][row] &= std::isnormal(factors[0][pair]);
    }
  }
};

// One row's pairs with the classes of one panel.
struct Strip {
  const float *a, *p;
  const Gain* gains;
  int64_t pairs;
  bool bounded;

  Strip(const Batch& batch, const Tile& tile, const Pairs& table, const float* products,
        int64_t row, int64_t column)
      : a(products + tile.at(row, column)),
        p(first_draw(batch, tile, products, row, column)),
        gains(table.gains[0] + row * batch.slots()),
        pairs(batch.pairs(row)),
        bounded(table.bounded[0][row] && !has_mask(batch, tile, row, column)) {}
};

// The two inner loops are kept out of line, where the compiler gives them every register.

// Adds to the lanes of each pair's total and moment.
template <bool Bounded>
ANGAUG_APART void strip_sums(const Strip& strip, const float* shifts, Vec* __restrict lanes) {
  const Vec a[2] = {load(strip.a), load(strip.a + kLanes)};
  const float* p = strip.p;
  const Gain* gains = strip.gains;
  for (int64_t k = 0, pairs = strip.pairs; k < pairs; ++k, p += kPanel, lanes += 2) {
    Vec total = lanes[0], moment = lanes[1];
    ANGAUG_EACH(u, 2) {
      const Vec sum = a[u] + load(p + u * kLanes);
      const Vec term =
          Bounded ? bounded_exp2(sum, gains[k]) : any_exp2(gains[k].plain * sum - shifts[k]);
      total += term, moment += term * sum;
    }
    lanes[0] = total, lanes[1] = moment;
  }
}

// Adds to `d_p`, then writes `d_a`. Bounded rows have `factors`, and others `unit` and `terms`.
template <bool Bounded>
ANGAUG_APART void strip_backward(const Strip& strip, const float* factors, float unit,
                                 const Terms* terms, float* d_p, float* d_a) {
  const Vec a[2] = {load(strip.a), load(strip.a + kLanes)};
  const float* p = strip.p;
  const Gain* gains = strip.gains;
  Vec total[2] = {};
  for (int64_t k = 0, pairs = strip.pairs; k < pairs; ++k, p += kPanel, d_p += kPanel) {
    const Gain gain = gains[k];
    const float factor = Bounded ? factors[k] : unit;
    Vec term[2];
    ANGAUG_EACH(u, 2) {
      const Vec sum = a[u] + load(p + u * kLanes);
      term[u] = Bounded ? bounded_exp2(sum, gain) : any_exp2(gain.plain * sum + terms[k].offset);
    }
    ANGAUG_EACH(u, 2) {
      total[u] += factor * term[u];
      store(d_p + u * kLanes, load(d_p + u * kLanes) + factor * term[u]);
    }
  }
  ANGAUG_EACH(u, 2) store(d_a + u * kLanes, total[u]);
}

// Writes each pair's largest logit in the tile, or its shift so far if that is larger.
static void find_shifts(const Batch& batch, const Tile& tile, const float* products, int64_t row,
                        const Gain* gains, const Sums* sums, Vec* most, float* shifts) {
  std::fill_n(most, batch.pairs(row), splat(kMasked));
  for (int64_t column = 0; column < tile.classes; column += kPanel) {
    const float* a = products + tile.at(row, column);
    const float* p = first_draw(batch, tile, products, row, column);
    for (int64_t k = 0, pairs = batch.pairs(row); k < pairs; ++k, p += kPanel)
      ANGAUG_EACH(u, 2) most[k] = at_least(load(a + u * kLanes) + load(p + u * kLanes), most[k]);
  }
  for (int64_t k = 0; k < batch.pairs(row); ++k) {
    shifts[k] = sums[k].shift;
    for (int lane = 0; lane < kLanes; ++lane)
      shifts[k] = std::max(shifts[k], gains[k].plain * most[k][lane]);
  }
}

// `space` has room for two vectors and a float for each slot.
static void tile_sums(const Batch& batch, const Tile& tile, const Pairs& table,
                      const float* products, float* space, Sums* sums) {
  const int64_t slots = batch.slots();
  Vec* const lanes = reinterpret_cast<Vec*>(space);  // of each pair's total, then of its moment
  float* const shifts = space + slots * kPanel;
  for (int64_t row = 0; row < batch.rows; ++row, sums += slots) {
    const Gain* gains = table.gains[0] + row * slots;
    const int64_t pairs = batch.pairs(row);
    const bool bounded = table.bounded[0][row];
    if (bounded)
      std::fill_n(shifts, pairs, 0.f);
    else
      find_shifts(batch, tile, products, row, gains, sums, lanes, shifts);
    std::fill_n(lanes, 2 * pairs, Vec{});

    for (int64_t column = 0; column < tile.classes; column += kPanel) {
      const Strip strip(batch, tile, table, products, row, column);
      (strip.bounded ? strip_sums<true> : strip_sums<false>)(strip, shifts, lanes);
    }

    for (int64_t k = 0; k < pairs; ++k) {
      const Vec both = sum_lanes(lanes[2 * k], lanes[2 * k + 1]) * kExp2Unit;
      // bounded_exp2 can turn a NaN into a number, but the moment keeps it.
      const float moment = gains[k].plain * both[kLanes / 2], total = both[0] + 0 * moment;
      sums[k] = bounded ? Sums{0.f, sums[k].total + total, sums[k].moment + moment}
                        : merge(sums[k], {shifts[k], total, moment});
    }
  }
}

// Writes dA and dP, which lie in `gradient` as A and P do in `products`.
static void tile_loss_backward(const Batch& batch, const Tile& tile, const Upstream& upstream,
                               const Pairs& table, const float* products, float* gradient) {
  for (int64_t column = 0; column < tile.classes; column += kPanel) {
    std::fill(gradient + tile.at(batch.rows, column), gradient + tile.at(tile.depth, column), 0.f);
    for (int64_t row = 0; row < batch.rows; ++row) {
      prefetch(products + tile.at(2 * row, column + kPanel), 2 * kPanel);
      const Strip strip(batch, tile, table, products, row, column);
      const int64_t first = row * batch.slots();
      float* const d_a = gradient + tile.at(row, column);
      // A row with no draws has one pair, whose "dP" is then overwritten.
      float* const d_p = batch.augmented(row) ? gradient + tile.at(batch.rows, column) : d_a;
      (strip.bounded ? strip_backward<true>
                     : strip_backward<false>)(strip, table.factors[0] + first,
                                              upstream.of_row(row) * kExp2Unit, batch.terms + first,
                                              d_p, d_a);
    }
  }
}
