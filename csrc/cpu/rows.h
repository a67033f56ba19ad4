// The work on single rows: each pair's label class, and the gradient through both normalisations.
// It is B * M * D operations, so it can afford double, which keeps small angles exact.

template <class A, class B>
ANGAUG_HOT double dot(const A* a, const B* b, int64_t size) {
  constexpr int kChains = 2 * kLanes;
  double sums[kChains] = {}, total = 0;
  int64_t d = 0;
  for (; d + kChains <= size; d += kChains)
#pragma omp simd
    for (int lane = 0; lane < kChains; ++lane) sums[lane] += double(a[d + lane]) * b[d + lane];
  for (; d < size; ++d) total += double(a[d]) * b[d];
  for (double sum : sums) total += sum;
  return total;
}

// Writes the unit vector and returns the inverse norm.
static double normalise(const float* vector, int64_t width, double* unit) {
  const double inverse = inverse_norm(dot(vector, vector, width));
  for (int64_t d = 0; d < width; ++d) unit[d] = vector[d] * inverse;
  return inverse;
}

// One row's unit embedding and its label's unit centre, which is 0 if the label is not here.
struct Units {
  double *u, *w, inverse_u, inverse_w = 0;

  Units(const Batch& batch, int64_t row, double* space) : u(space), w(space + batch.width) {
    inverse_u = normalise(batch.embeddings + row * batch.width, batch.width, u);
    if (batch.owns(row))
      inverse_w = normalise(batch.weight + batch.labels[row] * batch.width, batch.width, w);
    else
      std::fill(w, w + batch.width, 0.0);
  }
};

static void row_targets(const Batch& batch, int64_t row, const Units& units,
                        const double* draw_squares) {
  const int64_t width = batch.width, pairs = batch.pairs(row);
  Dots dots = {dot(units.u, units.u, width), dot(units.u, units.w, width), 0, 0, 0};
  Target* targets = batch.targets + row * batch.slots();
  for (int64_t k = 0; k < pairs; ++k) {
    if (batch.augmented(row)) {
      dots.uq = dot(units.u, batch.draws + k * width, width);
      dots.qw = dot(units.w, batch.draws + k * width, width);
      dots.qq = draw_squares[k];
    }
    targets[k] = make_target(batch.margin, dots, batch.augmented(row), batch.owns(row));
  }
  std::fill(targets + pairs, targets + batch.slots(), targets[0]);
}

static void through_norm(const double* d_unit, const double* unit, double inverse, int64_t width,
                         float* out) {
  const double along = is_projected(inverse) ? dot(d_unit, unit, width) : 0.0;
  for (int64_t d = 0; d < width; ++d) out[d] = float((d_unit[d] - along * unit[d]) * inverse);
}

// `d_u` arrives holding the other classes' part. `radial` has one value a pair, for logits only.
static void row_backward(const Batch& batch, const Upstream& upstream, int64_t row,
                         const Units& units, const double* radial, double* d_u, double* d_w,
                         float* d_embedding, float* d_centre) {
  const int64_t width = batch.width;
  const bool augmented = batch.augmented(row);
  std::fill(d_w, d_w + width, 0.0);
  Pull all = {0, 0};
  for (int64_t k = 0, pairs = pulling_pairs(batch, upstream, row); k < pairs; ++k) {
    const int64_t pair = row * batch.slots() + k;
    Pull pull;
    if (upstream.logits) {
      const float d_target =
          batch.owns(row) ? upstream.values[pair * batch.classes + batch.labels[row]] : 0.f;
      pull = pair_pull(batch.targets[pair], d_target, radial[k], augmented);
    } else {
      const double factor = upstream.of_row(row);
      pull = pair_pull(batch.targets[pair], factor * batch.terms[pair].d_target,
                       factor * batch.terms[pair].radial, augmented);
    }
    all.along += pull.along;
    all.inward += pull.inward;
    if (!augmented) continue;
    const float* q = batch.draws + k * width;
#pragma omp simd
    for (int64_t d = 0; d < width; ++d) {
      d_u[d] -= pull.inward * q[d];
      d_w[d] += pull.along * q[d];
    }
  }
  for (int64_t d = 0; d < width; ++d) {
    d_u[d] += all.along * units.w[d] - all.inward * units.u[d];
    d_w[d] += all.along * units.u[d];
  }
  if (d_embedding) through_norm(d_u, units.u, units.inverse_u, width, d_embedding);
  through_norm(d_w, units.w, units.inverse_w, width, d_centre);
}
