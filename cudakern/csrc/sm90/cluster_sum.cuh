// Adds up a tile whose K is split among the layers of a cluster, in distributed shared memory.
//
// Such a cluster computes only one tile, so its stages are free after the mainloop. Layer w % k
// owns the rows of consumer warp w. The other layers send it their accumulators, and it adds them
// in the layers' order and runs the epilogue.
//
//   drained   every consumer warp of the k blocks has finished its mainloop
//   summed    the other layers' accumulators have arrived. Counts bytes
#pragma once

#include "cutlass/arch/barrier.h"
#include "sm90/tile_scheduler.cuh"

namespace cudakern::sm90 {

template <class Tiling>
class ClusterSum {
  static constexpr int kWarps = 4 * Tiling::kConsumersPerTile;
  static constexpr int kVectors = Tiling::kPasses * Tiling::kN / 8;  // of one lane
  static constexpr int kWarpBytes = kVectors * 32 * sizeof(float4);

 public:
  /// The most that a block receives in its stages.
  static constexpr int kBytes = kWarps * kWarpBytes;
  static_assert(kMaxLayers <= 4, "with more, some owners would receive more than kBytes");

  /// One thread calls it.
  CUTLASS_DEVICE void init(Cluster cluster) {
    drained_.init(kWarps * cluster.k);
    summed_.init(kWarps);
  }

  /// Returns whether this warp owns its rows, and so has their sums.
  CUTLASS_DEVICE bool add(Cluster cluster, int warp, void* stages,
                          typename Tiling::Accumulator& accumulator) {
    int lane = threadIdx.x % 32, others = cluster.k - 1, owner = warp % cluster.k;
    int own = ClusterCoord::layer(cluster);
    auto rank_in = [&](int layer) {
      return cute::block_rank_in_cluster() + (layer - own) * cluster.area();
    };
    bool is_owner = owner == own;
    // (Other layer, Vector, Lane), after those of the owner's earlier warps.
    auto* slots = static_cast<float4*>(stages) + warp / cluster.k * others * kVectors * 32 + lane;

    if (lane == 0) summed_.arrive_and_expect_tx(is_owner * others * kWarpBytes);
    drained_.arrive(rank_in(lane), lane < cluster.k);
    drained_.wait(0);  // an owner waits too, since a block must outlive the others' arrivals
    if (!is_owner) {
      auto remote = [&](const void* local) {
        return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank_in(owner));
      };
      send(accumulator, remote(slots + (own - (own > owner)) * kVectors * 32), remote(&summed_));
      return false;
    }
    summed_.wait(0);
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kVectors; ++i, slots += 32) {
        float4 terms = *slots;
        accumulator(4 * i) += terms.x, accumulator(4 * i + 1) += terms.y;
        accumulator(4 * i + 2) += terms.z, accumulator(4 * i + 3) += terms.w;
      }
    } while (--others > 0);
    return true;
  }

 private:
  static CUTLASS_DEVICE void send(const typename Tiling::Accumulator& accumulator, uint32_t to,
                                  uint32_t barrier) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVectors; ++i, to += 32 * sizeof(float4)) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
          "{%1, %2, %3, %4}, [%5];" ::"r"(to),
          "f"(accumulator(4 * i)), "f"(accumulator(4 * i + 1)), "f"(accumulator(4 * i + 2)),
          "f"(accumulator(4 * i + 3)), "r"(barrier));
    }
  }

  cutlass::arch::ClusterBarrier drained_;
  cutlass::arch::ClusterTransactionBarrier summed_;
};

}  // namespace cudakern::sm90
