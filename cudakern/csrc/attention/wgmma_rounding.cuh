// Rounds fp32 q, k and v on their way into the stages of wgmma.cuh.
//
// The producer loads them a piece at a time into a small ring of its own. The other three warps of
// its warpgroup take the pieces in turn, write each to its stage in 16 bits, and arrive at that
// stage's barrier.
#pragma once

#include "attention/fused.hpp"
#include "attention/wgmma_ring.cuh"
#include "cute/arch/copy_sm90_tma.hpp"

namespace cudakern::attention {

template <class Element, int kWidth>
class RoundingRing {
  static constexpr int kWarps = 3, kBuffers = 7;  // all that the stages leave room for
  /// A warp must see each phase of a barrier that it waits for, so no two warps share one.
  static constexpr int kBarriers = kWarps * kBuffers;
  static constexpr int kChannels = piece_channels(kWidth), kLines = kPieceValues / kChannels;
  static constexpr int kLineBytes = kWidth * sizeof(Element);
  static constexpr int kRowPieces = kTileKeys * kWidth / kPieceValues;

 public:
  static constexpr int kRowArrivals = 32 * kRowPieces;

  struct Buffers {
    alignas(1024) float pieces[kBuffers][kPieceValues];
  };

  struct SharedStorage {
    cutlass::arch::ClusterTransactionBarrier full[kBarriers];
    cutlass::arch::ClusterBarrier empty[kBuffers];
    uint2 targets[kBuffers];  // where the piece goes, and its stage's barrier; zeros after the last
  };

  CUTLASS_DEVICE RoundingRing(Buffers& buffers, SharedStorage& shared)
      : buffers_(buffers), shared_(shared) {}

  /// The whole block calls this, and then synchronises.
  CUTLASS_DEVICE void initialise() {
    if (threadIdx.x >= kBarriers) return;
    shared_.full[threadIdx.x].init(1);
    if (threadIdx.x < kBuffers) shared_.empty[threadIdx.x].init(32);
    cutlass::arch::fence_barrier_init();
  }

  /// For the producer: 64 positions of each of `rows` rows.
  CUTLASS_DEVICE void load(const CUtensorMap& map, const Item& item, int rows, int position,
                           char* to, uint64_t* stage_full) {
    constexpr int kAcross = kWidth / kChannels;
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned i = 0; i < rows * kRowPieces; ++i) {
      int channel = i % kAcross * kChannels, line = i / kAcross * kLines;
      float* piece = buffers_.pieces[count_ % kBuffers];
      auto& full = post({address(to) + line * kLineBytes + channel * 2, address(stage_full)});
      full.arrive_and_expect_tx(sizeof(buffers_.pieces[0]));
      cute::SM90_TMA_LOAD_5D::copy(&map, reinterpret_cast<uint64_t*>(&full), sm90::kEvictNormal,
                                   piece, channel, position + line % kTileKeys, item.head,
                                   item.row + line / kTileKeys, item.batch);
    }
  }

  /// For the producer, after its last load().
  CUTLASS_DEVICE void finish() {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < kWarps; ++i) post({}).arrive();
  }

  /// For each of the three warps. A lane takes 32 consecutive values.
  CUTLASS_DEVICE void round(int warp) {
    int lane = threadIdx.x % 32;
    for (count_ = warp;; advance(kWarps)) {
      shared_.full[count_ % kBarriers].wait(count_ / kBarriers);
      uint2 target = shared_.targets[count_ % kBuffers];
      if (__all_sync(~0u, !target.y)) return;
      uint32_t from =
          swizzled<4 * kChannels>(address(buffers_.pieces[count_ % kBuffers] + 32 * lane));
      uint32_t to = swizzled<kLineBytes>(target.x + lane * 32 / kChannels * kLineBytes);
      CUTLASS_PRAGMA_UNROLL
      for (int half = 0; half < 2; ++half) {
        cute::array<float, 16> values;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) load_vector(values, i, from ^ 16 * (4 * half + i));
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2; ++i) {
          auto pair = [&](int j) {
            return round_pair<Element>(values[8 * i + j], values[8 * i + j + 1]);
          };
          asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to ^ 16 * (2 * half + i)),
                       "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6)));
        }
      }
      shared_.empty[count_ % kBuffers].arrive();
      cutlass::arch::fence_view_async_shared();  // wgmma reads these
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(target.y) : "memory");
    }
  }

 private:
  static CUTLASS_DEVICE uint32_t address(const void* at) { return cute::cast_smem_ptr_to_uint(at); }

  /// As TMA swizzles lines of kBytes.
  template <int kBytes>
  static CUTLASS_DEVICE uint32_t swizzled(uint32_t at) {
    return at ^ at / 128 % (kBytes / 16) * 16;
  }

  /// Waits for the next buffer, and gives the barrier that hands it over.
  CUTLASS_DEVICE auto& post(uint2 target) {
    shared_.empty[count_ % kBuffers].wait(count_ / kBuffers % 2 ^ 1);
    shared_.targets[count_ % kBuffers] = target;
    auto& full = shared_.full[count_ % kBarriers];
    advance(1);
    return full;
  }

  CUTLASS_DEVICE void advance(int pieces) {
    count_ += count_ + pieces < 2 * kBarriers ? pieces : pieces - 2 * kBarriers;
  }

  Buffers& buffers_;
  SharedStorage& shared_;
  unsigned count_ =
      0;  // of pieces, up to where both kinds of barrier are back in their first phase
};

}  // namespace cudakern::attention
