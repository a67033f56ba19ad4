// The products' operands. Each word is a float or, with Pack = 2, two bfloat16.

template <int Pack>
ANGAUG_HOT Vec multiply_add(Vec sum, Vec left, Vec right) {
  if constexpr (Pack == 1) return sum + left * right;
  const Bits a = Bits(left), b = Bits(right);
#ifdef ANGAUG_BFLOAT16
  return Vec(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)));
#else
  return sum + Vec(a << 16) * Vec(b << 16) + Vec(a >> 16 << 16) * Vec(b >> 16 << 16);
#endif
}

// Each word has a lane of `low` and the same lane of `high`.
ANGAUG_HOT Vec zip(Vec low, Vec high) {
  return Vec((Bits(low) + 0x8000) >> 16 | ((Bits(high) + 0x8000) & 0xFFFF0000));
}

// The next Pack vectors of a row as one of words. It touches only `left` floats, and keeps a NaN.
template <int Pack>
ANGAUG_HOT Vec load_words(const float* from, int64_t left) {
  if constexpr (Pack == 1) return load(from, left);
  const Vec first = load(from, left), second = load(from + kLanes, left - kLanes);
#ifdef ANGAUG_BFLOAT16
  return Vec(_mm512_cvtne2ps_pbh(__m512(second), __m512(first)));
#else
  Vec halves[2];
  ANGAUG_EACH(at, 2 * kLanes) {
    const float value = (at < kLanes ? first : second)[at % kLanes];
    halves[at % 2][at / 2] = value == value ? value : NAN;
  }
  return zip(halves[0], halves[1]);
#endif
}

// A matrix of Size columns as the products take it: as it is, or written to `spare` in bfloat16
// with two rows in one.
template <int Size>
ANGAUG_HOT const float* operand(const float* matrix, int64_t rows, float* spare) {
  if constexpr (kPack == 1) return matrix;
  const Word* __restrict from = reinterpret_cast<const Word*>(matrix);
  Word* __restrict to = reinterpret_cast<Word*>(spare);
  const auto rounded = [](uint32_t bits) { return (bits + 0x8000) >> 16; };
  for (int64_t pair = 0; pair < rows / 2; ++pair, from += 2 * Size, to += Size)
    for (int at = 0; at < Size; ++at) to[at] = rounded(from[at]) | rounded(from[Size + at]) << 16;
  for (int at = 0; at < rows % 2 * Size; ++at) to[at] = rounded(from[at]);
  return spare;
}
