// Threads and memory. Included before an instruction set is switched on, so that no inline
// function which the linker may share is compiled for a CPU that the user does not have.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <iterator>
#include <memory_resource>
#include <new>
#include <numeric>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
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
  std::atomic<bool> out_of_memory = false;  // an exception must not leave a thread
  const auto run = [&](int part) {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      work(part, size * part / parts, size * (part + 1) / parts);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  if (parts == 1) {
    run(0);
  } else {
#pragma omp parallel for num_threads(parts) schedule(static)
    for (int part = 0; part < parts; ++part) run(part);
  }
  if (out_of_memory) throw std::bad_alloc();
}

// Calls work(part, first row, rows) for groups of rows. They are dealt out in turn, since a batch
// may have its augmented rows together.
template <class Work>
void in_groups(int parts, int64_t rows, int64_t size, Work work) {
  in_parallel(parts, parts, [&](int part, int64_t, int64_t) {
    for (int64_t first = part * size; first < rows; first += parts * size)
      work(part, first, std::min(size, rows - first));
  });
}

// Keeps freed blocks of up to 4 MiB, whose pages malloc would have the next call fault in again.
inline std::pmr::memory_resource& scratch_memory() {
#ifdef __SANITIZE_ADDRESS__
  return *std::pmr::new_delete_resource();
#else
  static thread_local std::pmr::unsynchronized_pool_resource pool({1, 4 << 20});
  return pool;
#endif
}

// Uninitialised space in equal slices, each on cache lines of its own.
template <class T>
class Scratch {
  const int64_t size, bytes;
  T* const data;

 public:
  explicit Scratch(int64_t each, int64_t slices = 1)
      : size(round_up(each * sizeof(T), 64) / sizeof(T)),
        bytes(size * slices * sizeof(T)),
        data(static_cast<T*>(scratch_memory().allocate(bytes, 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { scratch_memory().deallocate(data, bytes, 64); }
  T* operator[](int64_t slice) const { return data + slice * size; }
};

}  // namespace angaug::cpu
