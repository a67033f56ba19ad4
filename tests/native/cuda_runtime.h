// Runs CUDA source on the CPU, in place of the toolkit's header.
//
// Each CUDA thread is a fiber with its own stack; blocks run one after another. ThreadSanitizer
// sees the fibers as threads that only __syncthreads orders, as on a card. A barrier or shuffle
// that some thread never reaches aborts. Atomics are not defined, so code that uses one does not
// compile. It is one translation unit's worth of state: include it from one file only.
#pragma once

#include <math.h>
#include <stdint.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define ON_TSAN(...) __VA_ARGS__
#else
#define ON_TSAN(...)
#endif

#define __global__ static
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define UNWATCHED __attribute__((no_sanitize("thread"), noinline)) static

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};
struct alignas(16) float4 {
  float x, y, z, w;
};

namespace shim {

constexpr int kMostThreads = 256, kStack = 1 << 16;

struct Barrier {
  int arrived;
  unsigned round;
  // What the threads bring, by the round's parity: none can be two rounds ahead of another.
  uint64_t values[2][kMostThreads];
};

static struct {
  ucontext_t host, contexts[kMostThreads];
  alignas(64) char stacks[kMostThreads][kStack];
  void *host_fiber, *fibers[kMostThreads];
  bool done[kMostThreads], progress, reversed, dry;
  int thread, threads;
  unsigned block, launches, blocks[64];
  Barrier barrier, warps[kMostThreads / 32];
  const std::function<void()>* body;
} state;

UNWATCHED unsigned thread() { return state.thread; }
UNWATCHED unsigned block() { return state.block; }

UNWATCHED void yield() {
  ON_TSAN(__tsan_switch_to_fiber(state.host_fiber, __tsan_switch_to_fiber_no_sync));
  swapcontext(&state.contexts[state.thread], &state.host);
}

// Waits for `size` threads, and returns the place of what they brought.
UNWATCHED uint64_t* meet(Barrier& barrier, int size, uint64_t value, [[maybe_unused]] bool orders) {
  const unsigned round = barrier.round;
  uint64_t* values = barrier.values[round % 2];
  values[state.thread % size] = value;
  ON_TSAN(if (orders) __tsan_release(values));
  state.progress = true;
  if (++barrier.arrived == size) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) yield();
  ON_TSAN(if (orders) __tsan_acquire(values));
  return values;
}

UNWATCHED uint64_t exchange(uint64_t value, int offset) {
  return meet(state.warps[state.thread / 32], 32, value, false)[state.thread % 32 ^ offset];
}

UNWATCHED unsigned ballot(bool vote) {
  const uint64_t* votes = meet(state.warps[state.thread / 32], 32, vote, false);
  unsigned all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= unsigned(votes[lane]) << lane;
  return all;
}

UNWATCHED bool any_in_block(bool vote, bool count) {
  const uint64_t* votes = meet(state.barrier, state.threads, vote, true);
  for (int other = 0; count && other < state.threads; ++other) vote |= votes[other] != 0;
  return vote;
}

UNWATCHED void fiber() {
  for (;;) {
    ON_TSAN(__tsan_acquire(&state.host));
    (*state.body)();
    ON_TSAN(__tsan_release(&state.done));
    state.done[state.thread] = state.progress = true;
    yield();
  }
}

UNWATCHED void run_block() {
  ON_TSAN(__tsan_release(&state.host));
  for (int t = 0; t < state.threads; ++t) state.done[t] = false;
  for (int left = state.threads; left;) {
    state.progress = false;
    for (int turn = 0; turn < state.threads; ++turn) {
      const int t = state.thread = state.reversed ? state.threads - 1 - turn : turn;
      if (state.done[t]) continue;
      ON_TSAN(__tsan_switch_to_fiber(state.fibers[t], __tsan_switch_to_fiber_no_sync));
      swapcontext(&state.host, &state.contexts[t]);
      left -= state.done[t];
    }
    if (!state.progress) std::fputs("a barrier or shuffle is divergent\n", stderr), std::abort();
  }
  ON_TSAN(__tsan_acquire(&state.done));
}

UNWATCHED void run(unsigned blocks, int threads, const std::function<void()>& body) {
  for (int t = 0; !state.body && t < kMostThreads; ++t) {
    getcontext(&state.contexts[t]);
    state.contexts[t].uc_stack = {state.stacks[t], 0, kStack};
    makecontext(&state.contexts[t], fiber, 0);
    state.contexts[t].uc_stack = {};  // or AddressSanitizer wipes the stack's state at each switch
    ON_TSAN(state.fibers[t] = __tsan_create_fiber(0));
  }
  ON_TSAN(state.host_fiber = __tsan_get_current_fiber());
  state.body = &body, state.threads = threads, state.blocks[state.launches++ % 64] = blocks;
  for (unsigned turn = 0; turn < blocks && !state.dry; ++turn) {
    state.block = state.reversed ? blocks - 1 - turn : turn;
    run_block();
  }
}

}  // namespace shim

// For the tests, through ctypes.
#define EXPORTED extern "C" __attribute__((visibility("default")))
EXPORTED unsigned shim_launches() { return shim::state.launches; }
EXPORTED unsigned shim_blocks(unsigned launch) { return shim::state.blocks[launch % 64]; }
EXPORTED void shim_reverse(int reversed) { shim::state.reversed = reversed; }
EXPORTED void shim_only_count(int dry) { shim::state.dry = dry; }

#define threadIdx (dim3(shim::thread()))
#define blockIdx (dim3(shim::block()))

inline void __syncthreads() { shim::any_in_block(false, false); }
inline int __syncthreads_or(int vote) { return shim::any_in_block(vote, true); }
inline unsigned __ballot_sync(unsigned, int vote) { return shim::ballot(vote); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int offset) {
  return T(__builtin_bit_cast(double,
                              shim::exchange(__builtin_bit_cast(uint64_t, double(value)), offset)));
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (!blocks || threads % 32 || threads > shim::kMostThreads) return cudaErrorInvalidConfiguration;
  shim::run(blocks, threads, [&] { kernel(arguments...); });
  return cudaSuccess;
}
