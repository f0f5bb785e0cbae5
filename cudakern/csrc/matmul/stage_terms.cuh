// Splits an fp32 stage of B into its TF32 terms in shared memory, which saves the pack's launch.
//
// TMA has written the values where the high terms belong. The low terms follow them with the same
// swizzle, so it does not matter which values a thread takes.
#pragma once

#include "cutlass/arch/barrier.h"
#include "matmul/tf32_terms.cuh"

namespace cudakern::matmul {

/// Each of `kThreads` threads calls this, and has then made its share ready for wgmma.
template <int kValues, int kThreads>
CUTLASS_DEVICE void split_stage(void* stage, int thread) {
  constexpr int kVectors = kValues / 4, kLoadsInFlight = 3;
  auto* high = static_cast<uint4*>(stage) + thread;
  CUTLASS_PRAGMA_UNROLL
  for (int first = 0; first < kVectors; first += kLoadsInFlight * kThreads) {
    uint4 values[kLoadsInFlight];
    auto for_each_vector = [&](auto body) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (int at = first + i * kThreads; at + kThreads <= kVectors || at + thread < kVectors)
          body(values[i], at);
      }
    };
    for_each_vector([&](uint4& own, int at) { own = high[at]; });
    for_each_vector([&](uint4 own, int at) {
      Terms x = Terms::of(own.x), y = Terms::of(own.y), z = Terms::of(own.z), w = Terms::of(own.w);
      high[at] = {x.high, y.high, z.high, w.high};
      high[at + kVectors] = {x.low, y.low, z.low, w.low};
    });
  }
  cutlass::arch::fence_view_async_shared();
}

}  // namespace cudakern::matmul
