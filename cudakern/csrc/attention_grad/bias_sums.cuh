// Adds up dbias within the key pass, on Hopper.
//
// A block keeps one tile of keys for all the rows of a split, and so has a stripe of that split's
// part to itself. Its warpgroups, a row each, put their rounded dS in shared memory. The three
// warps beside the producer's add up those rows, and add the sum to the stripe in L2. One thread
// makes all the additions to an element, so their order is fixed.
//
//   written[b]   every row's dS of a stage is in buffer b
//   read[b]      the three warps have read it
#pragma once

#include "attention_grad/held.cuh"
#include "core/pairs.cuh"
#include "cutlass/arch/barrier.h"

namespace cudakern::attention_grad {

template <int kRows>
class BiasSums {
  static constexpr int kBuffers = 2, kAdders = 3 * 32;
  static constexpr int kVectors = 2 * 2 * kWarpgroupThreads;  // (step, half, thread), in a stage

 public:
  CUTLASS_DEVICE void init_barriers() {
    for (int i = 0; i < kBuffers; ++i)
      written_[i].init(kRows * kWarpgroupThreads), read_[i].init(kAdders);
  }

  // In these three, `stage` counts the block's stages, modulo a multiple of 4.

  /// One step of the warpgroup's row.
  CUTLASS_DEVICE void put(int stage, int step, uint32_t own,
                          const cute::array<uint32_t, 8>& grads) {
    if (step == 0) read_[stage % kBuffers].wait(stage / kBuffers % 2 ^ 1);
    uint32_t first = cute::cast_smem_ptr_to_uint(grads_[stage % kBuffers]) + own;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t* four = &grads[4 * half];
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(
                       first + (2 * step + half) * kWarpgroupThreads * uint32_t{sizeof(uint4)}),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]));
    }
  }

  static CUTLASS_DEVICE uint32_t own_offset(int row) {
    return (row * kVectors + warpgroup_thread()) * sizeof(uint4);
  }

  CUTLASS_DEVICE void finish(int stage) { written_[stage % kBuffers].arrive(); }

  /// To a tile of the part, which is laid out as the packed bias.
  CUTLASS_DEVICE void add_to(int stage, char* tile, bool is_first) {
    written_[stage % kBuffers].wait(stage / kBuffers % 2);
    uint32_t first = cute::cast_smem_ptr_to_uint(grads_[stage % kBuffers]);
#pragma unroll 2
    for (int vector = warpgroup_thread() - 32; vector < kVectors; vector += kAdders) {
      cute::array<uint32_t, 4 * kRows> words;
      CUTLASS_PRAGMA_UNROLL
      for (int row = 0; row < kRows; ++row)
        load_vector(words, row, first + (row * kVectors + vector) * sizeof(uint4));
      float sums[8];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * kRows; ++i) {
        float2 two = widen_pair<bf16>(words[i]);
        float* own = sums + i % 4 * 2;
        own[0] = i < 4 ? two.x : own[0] + two.x, own[1] = i < 4 ? two.y : own[1] + two.y;
      }
      float4* to = reinterpret_cast<float4*>(tile) + vector + (vector & -kWarpgroupThreads);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float* four = sums + 4 * i;
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.f32 [%0], {%1, %2, %3, %4};"
            "@!p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(to + i * kWarpgroupThreads),
            "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(int{is_first}));
      }
    }
    read_[stage % kBuffers].arrive();
  }

 private:
  uint4 grads_[kBuffers][kRows][kVectors];
  cutlass::arch::ClusterBarrier written_[kBuffers], read_[kBuffers];
};

}  // namespace cudakern::attention_grad
