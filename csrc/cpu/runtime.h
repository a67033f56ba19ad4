// Threads and memory. Included before an instruction set is switched on, so that no inline
// function which the linker may share is compiled for a CPU that the user does not have.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "../philox.h"
#include "kernels.h"

#define ANGAUG_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define ANGAUG_TARGET_BEGIN(features) \
  ANGAUG_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ANGAUG_TARGET_END ANGAUG_PRAGMA(clang attribute pop)
#else
#define ANGAUG_TARGET_BEGIN(features) \
  ANGAUG_PRAGMA(GCC push_options) ANGAUG_PRAGMA(GCC target(features))
#define ANGAUG_TARGET_END ANGAUG_PRAGMA(GCC pop_options)
#endif

namespace angaug::cpu {

// A confident model's gradients are largely denormal, which x86 handles in slow microcode.
class FlushDenormals {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

// Calls work(part, begin, end) on equal shares of [0, size). The shares do not depend on how many
// threads OpenMP grants, so the same `parts` gives the same bits.
template <class Work>
void in_parallel(int parts, int64_t size, Work work) {
#pragma omp parallel for num_threads(parts) schedule(static) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    [[maybe_unused]] const FlushDenormals flush;
    work(part, size * part / parts, size * (part + 1) / parts);
  }
}

// Uninitialised space in equal slices, each on cache lines of its own. Made outside parallel
// regions, where running out of memory can still reach Python.
template <class T>
class Scratch {
  const int64_t size;
  T* const data;

 public:
  explicit Scratch(int64_t each, int64_t slices = 1)
      : size(round_up(each, 16)),
        data(static_cast<T*>(operator new(size * slices * sizeof(T), std::align_val_t{64}))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data, std::align_val_t{64}); }
  T* operator[](int64_t slice) const { return data + slice * size; }
};

// Touching a large new array 4 KiB at a time can cost more than computing its values.
inline void prefer_huge_pages([[maybe_unused]] float* array, [[maybe_unused]] int64_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t huge = 2 << 20;
  const uintptr_t begin = (uintptr_t(array) + huge - 1) / huge * huge;
  const uintptr_t end = uintptr_t(array + size) / huge * huge;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace angaug::cpu
