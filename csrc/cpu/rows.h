// The work on single rows: each pair's label class, and the gradient through both normalisations.
// Double keeps small angles exact. The products with the draws are in float, and take kRowGroup
// rows at a time, two operand rows each.

constexpr int kRowGroup = kBlockRows / 2;

template <class Real = double>
static double dot(const float* a, const float* b, int64_t size) {
  constexpr int kChains = 16 * kLanes / sizeof(Real);
  Real sums[kChains] = {}, total = 0;
  int64_t d = 0;
  for (; d + kChains <= size; d += kChains)
#pragma omp simd
    for (int lane = 0; lane < kChains; ++lane) sums[lane] += Real(a[d + lane]) * b[d + lane];
  for (; d < size; ++d) total += Real(a[d]) * b[d];
#pragma omp simd reduction(+ : total)
  for (int lane = 0; lane < kChains; ++lane) total += sums[lane];
  return total;
}

// A row's embedding and its label's centre: u = to_u * embedding and w = to_w * centre.
// If the label is not here, w is 0.
struct Row {
  const float *embedding, *centre;
  double to_u, to_w, uu, uw;

  Row(const Batch& batch, int64_t row)
      : embedding(batch.embeddings + row * batch.width),
        centre(batch.owns(row) ? batch.weight + batch.labels[row] * batch.width : embedding) {
    double ee = 0, ec = 0, cc = 0;
    const float *e = embedding, *c = centre;
#pragma omp simd reduction(+ : ee, ec, cc)
    for (int64_t d = 0; d < batch.width; ++d)
      ee += double(e[d]) * e[d], ec += double(e[d]) * c[d], cc += double(c[d]) * c[d];
    to_u = inverse_norm(ee), to_w = batch.owns(row) ? inverse_norm(cc) : 0.0;
    uu = ee * to_u * to_u, uw = ec * to_u * to_w;
  }
};

// `draws` is the transpose of Q in panels, and `left` has room for 2 * kBlockRows rows.
//
// q.w is found as q.u + q.(w - u), or likewise with -u, whichever is nearer to w. At small angles
// the rounding error of q.u then cancels in the cosine, and the other term's is small.
static void group_targets(const Batch& batch, const Row* measured, int64_t first, int64_t rows,
                          const float* draws, const double* draw_squares, float* left) {
  const int64_t width = batch.width;
  float* const plain = left + width * kBlockRows;
  Dots dots[kRowGroup];
  bool any = false;
  for (int64_t m = 0; m < rows; ++m) any |= batch.augmented(first + m);
  if (any) std::fill_n(plain, width * kBlockRows, 0.f);
  for (int64_t m = 0, row = first; m < rows; ++m, ++row) {
    const Row own = measured[row];
    dots[m] = {own.uu, own.uw, 0, 0, 0};
    if (!batch.augmented(row)) {
      std::fill_n(batch.targets + row * batch.slots(), batch.slots(),
                  make_target(batch.margin, dots[m], false, batch.owns(row)));
      continue;
    }
    const double sign = copysign(1.0, dots[m].uw);
    for (int64_t d = 0; d < width; ++d) {
      const double u = own.to_u * own.embedding[d];
      plain[2 * m * width + d] = float(u);
      plain[(2 * m + 1) * width + d] = float(own.to_w * own.centre[d] - sign * u);
    }
  }
  if (!any) return;

  interleave(plain, width, left);
  for (int64_t start = 0; start < batch.count; start += kPanel) {
    alignas(64) float found[kBlockRows][kPanel];
    in_blocks(2 * rows, [&](int64_t, auto& block) ANGAUG_INLINED {
      multiply<1, 1, kBlockRows>(block, left, draws + start * round_up(width, kLanes), width);
      ANGAUG_EACH_ROW(m, block) ANGAUG_EACH(u, 2) store(found[m] + u * kLanes, block[m][u]);
    });
    for (int64_t m = 0, row = first; m < rows; ++m, ++row) {
      if (!batch.augmented(row)) continue;
      const Margin margin = batch.margin;
      const double sign = copysign(1.0, dots[m].uw);
      for (int64_t k = start; k < std::min(start + kPanel, batch.count); ++k) {
        const double uq = found[2 * m][k - start], qw = sign * uq + found[2 * m + 1][k - start];
        batch.targets[row * batch.count + k] = make_target(
            margin, {dots[m].uu, dots[m].uw, uq, qw, draw_squares[k]}, true, batch.owns(row));
      }
    }
  }
}

// The sum of a row's pulls. Each one's parts are also written to `left`, kBlockRows apart.
// `radial` has one value a pair, for logits only.
static Pull row_pulls(const Batch& batch, const Upstream& upstream, int64_t row,
                      const float* radial, float* left) {
  const bool augmented = batch.augmented(row);
  Pull all = {0, 0};
  for (int64_t k = 0, pairs = pulling_pairs(batch, upstream, row); k < pairs; ++k) {
    const int64_t pair = row * batch.slots() + k;
    Pull pull;
    if (upstream.logits) {
      const float d_target =
          batch.owns(row) ? upstream.values[pair * batch.classes + batch.labels[row]] : 0.f;
      pull = pair_pull(batch.targets[pair], d_target, radial[pair], augmented);
    } else {
      const double factor = upstream.of_row(row);
      pull = pair_pull(batch.targets[pair], factor * batch.terms[pair].d_target,
                       factor * batch.terms[pair].radial, augmented);
    }
    all.along += pull.along;
    all.inward += pull.inward;
    left[k * kBlockRows] = float(pull.along);
    left[k * kBlockRows + 1] = float(-pull.inward);
  }
  return all;
}

// `d_u` is the gradient that the other classes and the draws give u, and `d_w` the draws' of w.
// Writes the embedding's gradient and adds to the centre's, each unless null.
template <class Real>
static void row_backward(const Batch& batch, int64_t row, const Row& own, Pull pull,
                         const float* d_u, const float* d_w, float* d_embedding, float* d_centre) {
  const int64_t width = batch.width;
  const float *e = own.embedding, *c = own.centre;
  const Real to_u = own.to_u, to_w = own.to_w, along = pull.along;
  if (d_embedding) {
    const double radial =
        dot<Real>(d_u, e, width) * own.to_u + pull.along * own.uw - pull.inward * own.uu;
    const Real inward = pull.inward + (is_projected(own.to_u) ? radial : 0.0);
    for (int64_t d = 0; d < width; ++d)
      d_embedding[d] = float((d_u[d] + along * (to_w * c[d]) - inward * (to_u * e[d])) * to_u);
  }
  if (d_centre) {
    const double drawn = batch.augmented(row) ? dot<Real>(d_w, c, width) * own.to_w : 0.0;
    const Real inward = is_projected(own.to_w) ? drawn + pull.along * own.uw : 0.0;
    for (int64_t d = 0; d < width; ++d)
      d_centre[d] += float((d_w[d] + along * (to_u * e[d]) - inward * (to_w * c[d])) * to_w);
  }
}

// What the pass over the classes leaves for the rows.
struct Partial {
  int ranges;
  Scratch<Row> rows;
  Scratch<float> d_units;  // of each range of classes: G W, in panels
  Scratch<float> radials;  // of each range: one value a pair, for logits only
};

// Backward for `count` rows, at most kRowGroup. `draws` is Q in panels.
// `space` has room for kBlockRows rows of slots and of padded columns.
static void group_backward(const Batch& batch, const Upstream& upstream, const int64_t* rows,
                           int count, const float* draws, const Partial& partial, float* space,
                           float* d_embeddings, float* d_weight) {
  const int64_t width = batch.width, columns = round_up(width, kPanel);
  const int64_t padded = d_units_rows(batch);
  // For each row, the draws weighted by its pairs' `along`, then by minus their `inward`.
  float *const drawn = space, *const left = space + kBlockRows * columns;
  Pull pulls[kRowGroup];
  bool any = false;
  std::fill_n(left, batch.slots() * kBlockRows, 0.f);
  for (int m = 0; m < count; ++m) {
    pulls[m] = row_pulls(batch, upstream, rows[m], partial.radials[0], left + 2 * m);
    any |= batch.augmented(rows[m]);
  }
  for (int64_t d = 0; any && d < columns; d += kPanel)
    in_blocks(2 * count, [&](int64_t, auto& block) ANGAUG_INLINED {
      multiply<1, 1, kBlockRows>(block, left, draws + d * panel_rows(batch.count), batch.count);
      ANGAUG_EACH_ROW(m, block)
      ANGAUG_EACH(u, 2) store(drawn + m * columns + d + u * kLanes, block[m][u]);
    });

  for (int m = 0; m < count; ++m) {
    const int64_t row = rows[m];
    float *const d_w = drawn + 2 * m * columns, *const d_u = d_w + columns;
    if (!batch.augmented(row)) std::fill_n(d_w, 2 * columns, 0.f);
    for (int range = 0; range < partial.ranges; ++range)
      for (int64_t d = 0; d < columns; d += kPanel) {
        const float* from = partial.d_units[range] + d * padded + row * kPanel;
        ANGAUG_EACH(u, 2)
          store(d_u + d + u * kLanes, load(d_u + d + u * kLanes) + load(from + u * kLanes));
      }
    // The terms cancel down to the sine of the angle, so float serves unless that is small.
    const Row& own = partial.rows[0][row];
    const auto finish = fabs(own.uw) < 0.9 ? row_backward<float> : row_backward<double>;
    finish(batch, row, own, pulls[m], d_u, d_w, d_embeddings ? d_embeddings + row * width : nullptr,
           d_weight && batch.owns(row) ? d_weight + batch.labels[row] * width : nullptr);
  }
}
