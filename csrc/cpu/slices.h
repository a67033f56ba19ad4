// With few classes there are not enough tiles to go round, and the rows' arrays outweigh the
// weight. Threads then own slices of the rows, each a small batch that stays in cache from start to
// end.

constexpr int64_t kFewClasses = 256, kSliceRows = 96;

// The rows of a slice, or all of them if slicing would not pay. Each repeats the draws' products.
static int64_t slice_rows(const Batch& batch, int parts) {
  const int64_t most = std::max(kSliceRows, std::min(ceil_div(batch.rows, parts), 4 * batch.count));
  const int64_t slices = ceil_div(batch.rows, most), panels = ceil_div(batch.classes, kPanel);
  if (batch.classes > kFewClasses || slices < std::min<int64_t>(parts, panels)) return batch.rows;
  return ceil_div(batch.rows, slices > parts ? round_up(slices, parts) : slices);
}

class Slice {
  const Batch& whole;
  const int64_t first;
  const Scratch<float> products, inverse_norms;

  // Calls copy(the slice's values, the whole's, how many) for A, and for P if `draws`.
  template <class Copy>
  void each_panel(bool draws, Copy copy) const {
    const Tile own = {0, batch.classes, product_rows(batch)};
    const Tile all = {0, batch.classes, product_rows(whole)};
    for (int64_t j = 0; j < batch.classes; j += kPanel) {
      copy(batch.products + own.at(0, j), whole.products + all.at(first, j), batch.rows * kPanel);
      if (draws)
        copy(batch.products + own.at(batch.rows, j), whole.products + all.at(whole.rows, j),
             (own.depth - batch.rows) * kPanel);
    }
  }

 public:
  Batch batch;

  Slice(const Batch& whole, int64_t first, int64_t rows)
      : whole(whole),
        first(first),
        products((rows + whole.count) * whole.stride),
        inverse_norms(whole.stride),
        batch(whole) {
    batch.rows = rows;
    batch.embeddings += first * batch.width;
    batch.labels += first;
    if (batch.augment) batch.augment += first;
    batch.targets += first * batch.slots();
    batch.terms += first * batch.slots();
    batch.products = products[0];
    batch.inverse_norms = inverse_norms[0];
  }

  // What slices have in common is written by the first that has it.
  void save() const {
    Batch before = whole;
    before.rows = first;
    each_panel(product_rows(before) == first,
               [](const float* own, float* all, int64_t size) { std::copy_n(own, size, all); });
    if (!first) std::copy_n(inverse_norms[0], round_up(batch.classes, kPanel), whole.inverse_norms);
  }

  void restore() const {
    each_panel(true,
               [](float* own, const float* all, int64_t size) { std::copy_n(all, size, own); });
    std::copy_n(whole.inverse_norms, round_up(batch.classes, kPanel), inverse_norms[0]);
  }
};

static void forward(const Batch& batch, Sums* sums, float* logits, int parts) {
  const int64_t size = slice_rows(batch, parts), slots = batch.slots();
  if (size == batch.rows) return forward_by_classes(batch, sums, logits, parts);
  if (sums) std::fill_n(sums, parts * batch.rows * slots, no_sums(batch.margin));
  in_groups(parts, batch.rows, size, [&](int, int64_t first, int64_t rows) {
    const Slice slice(batch, first, rows);
    forward_by_classes(slice.batch, sums ? sums + first * slots : nullptr,
                       logits ? logits + first * slots * batch.classes : nullptr, 1);
    slice.save();
  });
}

static void backward(const Batch& batch, const Upstream& upstream, float* d_embeddings,
                     float* d_weight, int parts) {
  const int64_t size = slice_rows(batch, parts),
                weights = d_weight ? batch.classes * batch.width : 0;
  if (size == batch.rows)
    return backward_by_classes(batch, upstream, d_embeddings, d_weight, parts);
  parts = int(std::min<int64_t>(parts, ceil_div(batch.rows, size)));
  const Scratch<float> totals(weights, parts), latest(weights, parts);
  for (int part = 0; part < parts; ++part) std::fill_n(totals[part], weights, 0.f);
  in_groups(parts, batch.rows, size, [&](int part, int64_t first, int64_t rows) {
    const Slice slice(batch, first, rows);
    slice.restore();
    Upstream own = upstream;
    own.values += first * (own.logits ? batch.slots() * batch.classes : own.step);
    backward_by_classes(slice.batch, own,
                        d_embeddings ? d_embeddings + first * batch.width : nullptr,
                        d_weight ? latest[part] : nullptr, 1);
    for (int64_t at = 0; at < weights; ++at) totals[part][at] += latest[part][at];
  });
  std::copy_n(totals[0], weights, d_weight);
  for (int part = 1; part < parts; ++part)
    for (int64_t at = 0; at < weights; ++at) d_weight[at] += totals[part][at];
}
