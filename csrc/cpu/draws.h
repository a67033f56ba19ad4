// The draws: standard normals times the factor's transpose.

// In the order of memory, which matters: a row's last four may spill into the next row.
static void write_normals(int64_t seed, int64_t first, int64_t rows, int64_t rank, float* out) {
  for (int64_t k = first; k < first + rows; ++k, out += rank)
    for (int64_t group = 0; group < ceil_div(rank, 4); ++group)
      four_normals(uint64_t(seed), uint32_t(k), uint32_t(group), out + 4 * group);
}

static void draw(const float* factor, int64_t width, int64_t rank, bool transposed, float strength,
                 int64_t seed, int64_t count, float* draws, int parts) {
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
