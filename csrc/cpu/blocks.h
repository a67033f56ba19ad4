// A matrix product, one register block at a time, and the layouts that feed it.
// A panel is kPanel columns of a matrix, stored row after row.

constexpr int kPanel = 2 * kLanes;

// Room for this many rows in a panel. It is odd, so that a row's panels use different cache sets.
constexpr int64_t panel_rows(int64_t rows) { return rows | 1; }

template <int Rows>
using Block = Vec[Rows][2];

ANGAUG_HOT void prefetch(const float* from, int64_t size) {
  for (int64_t at = 0; at < size; at += 16) __builtin_prefetch(from + at, 0, 2);
}

// Memory to prefetch during a product. All at once, the requests would stall the core.
struct Ahead {
  const float* from;
  int64_t size;
};

// block[m] += sum over k of left[m * RowStep + k * DepthStep] * panel[k], in its first Vectors
template <int Pack, int RowStep, int DepthStep, int Vectors = 2, int Rows, class... Aheads>
ANGAUG_HOT void multiply(Block<Rows>& block, const float* left, const float* panel, int64_t depth,
                         Aheads... ahead) {
  // Each step fetches at most a cache line, and `size` becomes that stride.
  (prefetch(ahead.from + 16 * depth, ahead.size - 16 * depth), ...);
  ((ahead.size = std::min(16, int(ahead.size + depth - 1) / int(depth))), ...);
#pragma GCC unroll 8
  for (int64_t k = 0; k < depth; ++k, left += DepthStep, panel += kPanel) {
    ((prefetch(ahead.from, 1), ahead.from += ahead.size), ...);
    const Vec low = load(panel), high = load(panel + kLanes);
    ANGAUG_EACH(m, Rows) {
      const Vec each = Pack == 1 ? splat(left[m * RowStep])
                                 : Vec(Bits{} + reinterpret_cast<const Word*>(left)[m * RowStep]);
      block[m][0] = multiply_add<Pack>(block[m][0], each, low);
      if constexpr (Vectors == 2) block[m][1] = multiply_add<Pack>(block[m][1], each, high);
    }
  }
}

// Calls work(first row, block of zeros) until `rows` are covered. The last block may overshoot
// them.
template <class Work>
ANGAUG_HOT void in_blocks(int64_t rows, Work work) {
  constexpr int third = kBlockRows / 3;
  int64_t first = 0;
  for (; first + 2 * third < rows; first += kBlockRows) {
    Block<kBlockRows> block = {};
    work(first, block);
  }
  if (first + third < rows) {
    Block<2 * third> block = {};
    work(first, block);
  } else if (first < rows) {
    Block<third> block = {};
    work(first, block);
  }
}

#define ANGAUG_EACH_ROW(index, block) ANGAUG_EACH(index, int(sizeof(block) / sizeof(block[0])))

// Writes up to kPanel rows of a matrix as the columns of a panel of words, and those words'
// squares, summed for each row.
template <int Pack = 1>
static void transpose_to_panel(const float* matrix, int64_t rows, int64_t width, float* panel,
                               float* sums_of_squares) {
  for (int first = 0; first < kPanel; first += kLanes) {
    Vec squares[4] = {};
    for (int64_t d = 0; d < width; d += Pack * kLanes) {
      Vec square[kLanes];
      if (first + kLanes <= rows && d + Pack * kLanes <= width) {
        ANGAUG_EACH(j, kLanes)
          square[j] = load_words<Pack>(matrix + (first + j) * width + d, Pack * kLanes);
      } else {
        ANGAUG_EACH(j, kLanes)
          square[j] = first + j < rows
                          ? load_words<Pack>(matrix + (first + j) * width + d, width - d)
                          : Vec{};
      }
      transpose(square);
      ANGAUG_EACH(j, kLanes) {
        store(panel + (d / Pack + j) * kPanel + first, square[j]);
        squares[j % 4] = multiply_add<Pack>(squares[j % 4], square[j], square[j]);
      }
    }
    store(sums_of_squares + first, (squares[0] + squares[1]) + (squares[2] + squares[3]));
  }
}

// Writes one row of a matrix that is stored as panels of `rows` rows.
ANGAUG_HOT void row_to_panels(const float* row, int64_t width, float* first_panel, int64_t rows) {
  for (int64_t d = 0; d < width; d += kPanel)
    ANGAUG_EACH(u, 2)
      store(first_panel + d * rows + u * kLanes,
            load(row + d + u * kLanes, width - d - u * kLanes));
}

// Writes kBlockRows rows as the left side of a product: (width, kBlockRows).
static void interleave(const float* __restrict rows, int64_t width, float* __restrict out) {
  // A square's rows overlap in `out`, and each overwrites the spare lanes of the one before.
  int64_t d = 0;
  if constexpr (kBlockRows <= kLanes)
    for (; d + kLanes < width; d += kLanes) {
      Vec square[kLanes] = {};
      ANGAUG_EACH(m, kBlockRows) square[m] = load(rows + m * width + d);
      transpose(square);
      ANGAUG_EACH(j, kLanes) store(out + (d + j) * kBlockRows, square[j]);
    }
  for (; d < width; ++d)
    ANGAUG_EACH(m, kBlockRows) out[d * kBlockRows + m] = rows[m * width + d];
}
