// The ring of stages in wgmma.cuh.
#pragma once

#include "attention/wgmma_lines.cuh"
#include "cute/arch/cluster_sm90.hpp"
#include "cutlass/arch/barrier.h"

namespace cudakern::attention {

template <class Element, int kWidth_, int kRows, int kQueryTiles, int kStages>
class StageRing {
 public:
  static constexpr int kWidth = kWidth_;
  /// A line is one query, key or value. TMA swizzles over its bytes.
  static constexpr int kLineBytes = sizeof(Element) * kWidth, kRowBytes = kTileKeys * kLineBytes;
  static constexpr int kRowsBytes = kRows * kRowBytes, kMaskBytes = kRows * kMaskTileBytes;
  /// wgmma cannot transpose 32 bits, so those values come transposed: see tiles.hpp.
  static constexpr bool kIsTf32 = sizeof(Element) == 4;
  static constexpr int kValueRowBytes = kIsTf32 ? kTransposedTileBytes : kRowBytes;
  static constexpr int kValues = kRowsBytes, kBias = kValues + kRows * kValueRowBytes;  // offsets
  static_assert(!kIsTf32 || (kWidth == kTransposedWidth && kLineBytes == 128),
                "one swizzle serves k and v");
  static constexpr int kStageBytes = kBias + kQueryTiles * kBiasTileBytes;
  static_assert(kQueryTiles * kRowsBytes <= kStageBytes, "an item's queries take one stage");
  static_assert(kStages >= 2, "a consumer holds two stages while it passes from one to the next");

  struct SharedStorage {
    alignas(1024) char stages[kStages][kStageBytes];
    uint4 ones[kLineBytes];           // 16 lines
    char masks[kStages][kMaskBytes];  // beside the queries, the rows' summaries
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];
  };

  CUTLASS_DEVICE explicit StageRing(SharedStorage& shared) : shared_(shared) {}

  /// The whole block calls this, and then synchronises.
  CUTLASS_DEVICE void initialise(int fill_arrivals, int consumer_threads) {
    if (threadIdx.x == 0) {
      for (auto& each : shared_.full) each.init(fill_arrivals);
      for (auto& each : shared_.empty) each.init(consumer_threads);
      cutlass::arch::fence_barrier_init();
    }
    WgmmaLines<Element, kWidth>::fill_with_ones(shared_.ones);
  }

  /// For the producer, before each fill().
  CUTLASS_DEVICE void wait_until_empty() const { shared_.empty[stage_].wait(phase_ ^ 1); }

  /// `copy(stage, mask, barrier)` starts copies of `bytes` in all.
  template <class Copy>
  CUTLASS_DEVICE void fill(int bytes, Copy copy) {
    shared_.full[stage_].arrive_and_expect_tx(bytes);
    copy(shared_.stages[stage_], shared_.masks[stage_],
         reinterpret_cast<uint64_t*>(&shared_.full[stage_]));
    advance();
  }

  /// Waits for the next stage, and gives its index.
  CUTLASS_DEVICE int acquire() {
    int stage = stage_;
    shared_.full[stage].wait(phase_);
    advance();
    return stage;
  }

  /// Each consumer thread calls this once its MMAs and its loads from the stage have finished.
  CUTLASS_DEVICE void release(int stage) const { shared_.empty[stage].arrive(); }

  CUTLASS_DEVICE void skip(int stages) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (; stages > 0; --stages) {
      release(acquire());
    }
  }

  CUTLASS_DEVICE uint32_t address(int stage) const {
    return cute::cast_smem_ptr_to_uint(shared_.stages) + stage * kStageBytes;
  }

  CUTLASS_DEVICE const char* mask(int stage) const { return shared_.masks[stage]; }

  CUTLASS_DEVICE uint32_t ones() const { return cute::cast_smem_ptr_to_uint(shared_.ones); }

 private:
  CUTLASS_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

  SharedStorage& shared_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace cudakern::attention
