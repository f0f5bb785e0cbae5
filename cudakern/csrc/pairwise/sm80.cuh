// The stages' copies and MMAs, on the instructions that every GPU from sm_80 on has. See
// pairwise/sm90.cuh for what each member does.
//
// A warp's part of a wgmma has mma.sync's layout, so each warp multiplies its own 16 pairs, and
// reads the same panel by ldmatrix. All threads copy, and __syncthreads() replaces the mbarriers.
#pragma once

#include "core/overlap.cuh"
#include "pairwise/resident.cuh"
#include "sm80/copy.cuh"
#include "sm80/tiling.cuh"

namespace cudakern::pairwise {

struct Sm80 {
  static constexpr bool kIsPortable = true;
  using Barrier = uint64_t;  // unused

  static CUTLASS_DEVICE void initialise(Barrier&, int) {}
  static CUTLASS_DEVICE void fence_barrier_init() {}
  static CUTLASS_DEVICE void expect(Barrier&, int) {}

  static CUTLASS_DEVICE void copy(const char* from, char* to, int bytes, Barrier&) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x * kBytes; i < bytes; i += blockDim.x * kBytes) {
      sm80::copy_async(cute::cast_smem_ptr_to_uint(to + i), {from + i, kBytes});
    }
  }

  static CUTLASS_DEVICE void commit_copies() { cute::cp_async_fence(); }

  /// Unlike with __syncthreads(), the warps may come from different places in the code.
  static CUTLASS_DEVICE void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

  template <int kPending>
  static CUTLASS_DEVICE void wait_for_copies() {
    cute::cp_async_wait<kPending>();
    sync_block();
  }

  template <class Weights>
  static CUTLASS_DEVICE void load_steps(const Weights& weights, Barrier* loaded,
                                        const WarpgroupScheduler&, int, bool) {
    load_all(weights, *loaded);
  }

  template <class Weights>
  static CUTLASS_DEVICE void load_all(const Weights& weights, Barrier& loaded) {
    weights.for_each_copy(0, weights.range.count, [&](const char* from, char* to, int bytes) {
      copy(from, to, bytes, loaded);
    });
    commit_copies(), wait_for_copies<0>();
  }

  static CUTLASS_DEVICE void wait_for_weights(Barrier&) {}
  static CUTLASS_DEVICE void prepare_tiles(const CUtensorMap&) {}

  template <int kChannels>
  static CUTLASS_DEVICE void request_tile(const CUtensorMap&, const PairTensor& planes,
                                          const WarpgroupScheduler& scheduler, int which,
                                          char* tile, Barrier&) {
    constexpr int kLineBytes = kTilePairs * 2, kVectors = kLineBytes / kBytes;
    constexpr int kLines = kWarpgroupThreads / kVectors;
    PairCoord coord = scheduler.coord(which);
    int vector = thread_index() % kVectors, line = thread_index() / kVectors % kLines;
    const char* from = planes.data + coord.item * planes.item + line * planes.channel +
                       (coord.pair & -kTilePairs) * planes.column + vector * kBytes;
    uint32_t to =
        cute::cast_smem_ptr_to_uint(tile) + line * kLineBytes + (vector ^ line % 8) * kBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kChannels; i += kLines, from += kLines * planes.channel) {
      sm80::copy_async(to + i * kLineBytes, {from, line + i < planes.width ? kBytes : 0});
    }
  }

  static CUTLASS_DEVICE void wait_for_tile(const WarpgroupScheduler& scheduler, Barrier&, int) {
    commit_copies(), cute::cp_async_wait<0>();
    scheduler.sync();
  }

  template <class Element, int kCount, class Operands>
  static CUTLASS_DEVICE void start(char* matrices, Fragment& accumulator, Operands operands) {
    constexpr int kBlocks = kStepColumns / 16, kLineBytes = kSlabChannels * 2;
    int lane = thread_index() % 32;
    uint32_t first = cute::cast_smem_ptr_to_uint(matrices) +
                     (lane / 16 * 8 + lane % 8) * kLineBytes + (lane / 8 % 2 ^ lane % 8) * kBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      auto operand = operands(i / 4);
      uint32_t line = (first ^ i % 4 * sm80::kStepBytes) + cute::get<1>(operand) * kSlabBytes;
      sm80::Block columns[kBlocks];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kBlocks; ++j)
        sm80::load_block<false>(line + j * 16 * kLineBytes, columns[j]);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kBlocks; ++j) {
        sm80::multiply_add<Element>(cute::get<0>(operand) + i % 4 * 4, columns[j],
                                    &accumulator[8 * j]);
      }
    }
  }

  static CUTLASS_DEVICE void wait(Fragment&) {}
  static CUTLASS_DEVICE void pin(Fragment&) {}

  /// After movmatrix, a quad has one channel, and each of its lanes two pairs.
  static CUTLASS_DEVICE int storing_offset() {
    int channel = thread_index() % 32 / 4, warp = thread_index() / 32 % 4;
    return channel * 128 + (2 * warp ^ channel) * kBytes + quad_lane() * 4;
  }

  static CUTLASS_DEVICE void store_transposed(uint32_t address, const uint32_t* packed) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      void* to = __cvta_shared_to_generic((address ^ i % 2 * kBytes) + i / 2 * 8 * 128);
      uint32_t pairs;
      cute::SM75_U32x1_MOVM_T::copy(packed[i], pairs);
      *static_cast<uint32_t*>(to) = pairs;
    }
  }

 private:
  static constexpr int kBytes = sm80::kVectorBytes;
};

}  // namespace cudakern::pairwise
