// The draws: standard normals times the factor's transpose.

// In the order of memory, which matters: a row's last four may spill into the next row.
static void write_normals(int64_t seed, int64_t first, int64_t rows, int64_t rank, float* out) {
  for (int64_t k = first; k < first + rows; ++k, out += rank)
    for (int64_t group = 0; group < ceil_div(rank, 4); ++group)
      four_normals(uint64_t(seed), uint32_t(k), uint32_t(group), out + 4 * group);
}

// For a few draws, laying the factor out in panels would take longer than the product.
static void draw_by_rows(const float* factor, int64_t width, int64_t rank, float scale,
                         int64_t seed, int64_t count, float* draws, int parts) {
  const Scratch<float> normals(count * rank + 4);
  write_normals(seed, 0, count, rank, normals[0]);
  in_parallel(parts, width, [&](int, int64_t begin, int64_t end) {
    for (int64_t d = begin; d < end; ++d)
      for (int64_t k = 0; k < count; ++k) {
        const float *row = factor + d * rank, *normal = normals[0] + k * rank;
        Vec sums[2] = {};
        int64_t at = 0;
        for (; at + kPanel <= rank; at += kPanel)
          ANGAUG_EACH(u, 2) sums[u] += load(row + at + u * kLanes) * load(normal + at + u * kLanes);
        for (; at < rank; at += kLanes)
          sums[0] += load(row + at, rank - at) * load(normal + at, rank - at);
        draws[k * width + d] = scale * sum_lanes(sums[0] + sums[1], Vec{})[0];
      }
  });
}

static void draw(const float* factor, int64_t width, int64_t rank, bool transposed, float strength,
                 int64_t seed, int64_t count, float* draws, int parts) {
  if (count <= 3 && !transposed)
    return draw_by_rows(factor, width, rank, sqrtf(strength), seed, count, draws, parts);
  const Scratch<float> normals(round_up(count, kBlockRows) * rank);
  const Scratch<float> panels(round_up(rank, kLanes) * kPanel, parts);
  in_groups(parts, count, kBlockRows, [&](int part, int64_t first, int64_t rows) {
    write_normals(seed, first, rows, rank, panels[part]);
    std::fill(panels[part] + rows * rank, panels[part] + kBlockRows * rank, 0.f);
    interleave(panels[part], rank, normals[0] + first * rank);
  });
  in_groups(parts, width, kPanel, [&](int part, int64_t d, int64_t size) {
    float *panel = panels[part], unused[kPanel];
    if (transposed)
      for (int64_t k = 0; k < rank; ++k)
        row_to_panels(factor + k * width + d, size, panel + k * kPanel, rank);
    else
      transpose_to_panel(factor + d * rank, size, rank, panel, unused);
    const float scale = sqrtf(strength);
    in_blocks(count, [&](int64_t first, auto& block) ANGAUG_INLINED {
      multiply<1, 1, kBlockRows>(block, normals[0] + first * rank, panel, rank);
      ANGAUG_EACH_ROW(m, block)
      ANGAUG_EACH(u, 2)
        store(draws + (first + m) * width + d + u * kLanes, scale * block[m][u],
              first + m < count ? size - u * kLanes : 0);
    });
  });
}
