// Attention on Hopper, in 16 bits or TF32. At these widths the instructions around the exponentials
// bound it, and not the tensor cores, so the main loop has as few as it can.
//
// The kernel is persistent. A producer warp streams each item through a ring of stages: first its
// queries, and then a stage for each key tile. A consumer warpgroup takes one query tile of several
// rows, which share the bias in its registers. See wgmma_rows.cuh for its main loop.
//
//   a stage:  | for each row: k | for each row: v | for each query tile: the bias |
//
// In bf16 and TF32 the exponentials have the range of fp32, so a warpgroup first tries them with no
// shift at all, and checks the sums afterwards. If they left the range in which that is exact, it
// notes the item, and shifts by the running maximum from then on. The block ends by repeating the
// noted items.
#pragma once

#include "attention/fused.cuh"
#include "attention/wgmma_rounding.cuh"
#include "attention/wgmma_rows.cuh"
#include "core/overlap.cuh"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/reg_reconfig.h"

namespace cudakern::attention {

template <class Element, int kWidth, int kWarpgroupRows, int kRowGroups, int kQueryTiles,
          int kStages>
class WgmmaBlock {
  static constexpr int kRows = kWarpgroupRows * kRowGroups, kConsumers = kRowGroups * kQueryTiles;
  using Ring = StageRing<Element, kWidth, kRows, kQueryTiles, kStages>;
  using Rows = WarpgroupRows<Element, Ring, kWarpgroupRows>;
  static constexpr bool kMayRound = !Ring::kIsTf32;
  static_assert(kQueryTiles == 2, "a stage of queries has as many pieces as one of k and v");
  using Rounding = RoundingRing<Element, kWidth>;
  struct NoStorage {};
  static constexpr int kLaunchRegisters = 512 / (kConsumers + 1) / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - 24) / kConsumers / 8 * 8;
  static constexpr int kProducerRegisters =
      kLaunchRegisters * (kConsumers + 1) - kConsumers * kConsumerRegisters;

 public:
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

  struct SharedStorage : std::conditional_t<kMayRound, typename Rounding::Buffers, NoStorage>,
                         Ring::SharedStorage {
    typename Rounding::SharedStorage rounding;
    // By Walk::slot. The producer cannot be so many items ahead that it overwrites one in use.
    Destination destinations[kStages];
    int failed_items[kConsumers];         // -1 for none
    cutlass::arch::ClusterBarrier tried;  // the consumers have tried each item once
  };

  static FusedAttention::Shape shape(const Entry* entry) {
    return {{false, dtype_of<Element>(), 1, kWidth, kRows, kQueryTiles}, kThreads, entry};
  }

  CUTLASS_DEVICE WgmmaBlock(const Params& p, SharedStorage& shared)
      : p_(p), a_(p.attention), shared_(shared), ring_(shared) {}

  CUTLASS_DEVICE void run() {
    ring_.initialise(1 + rounds() * 2 * kRows * Rounding::kRowArrivals,
                     kConsumers * kWarpgroupThreads);
    if constexpr (kMayRound) Rounding(shared_, shared_.rounding).initialise();
    if (threadIdx.x < kConsumers) shared_.failed_items[threadIdx.x] = -1;
    if (threadIdx.x == 0) shared_.tried.init(kConsumers * kWarpgroupThreads + 32);
    __syncthreads();
    int warp = cutlass::canonical_warp_idx_sync();
    if (warp >= 4 * kConsumers) {
      cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == 4 * kConsumers) return produce();
      if constexpr (kMayRound) {
        if (rounds()) Rounding(shared_, shared_.rounding).round(warp % 4 - 1);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(warp / 4);
    }
  }

 private:
  /// The block's items, and then those that failed. The consumers and the producer's warp each walk
  /// it.
  class Walk {
   public:
    int index = blockIdx.x, slot = 0;

    CUTLASS_DEVICE bool is_repeat() const { return repeats_ > 0; }

    CUTLASS_DEVICE bool advance(int items, SharedStorage& shared) {
      slot = slot + 1 < kStages ? slot + 1 : 0;
      if (!is_repeat()) {
        if ((index += gridDim.x) < items) return true;
        shared.tried.arrive(), shared.tried.wait(0);
        index = -1;
      }
      int next = INT_MAX;
      CUTLASS_PRAGMA_UNROLL
      for (int each : shared.failed_items) next = each > index ? min(next, each) : next;
      index = __reduce_min_sync(~0u, next), ++repeats_;
      return index < items;
    }

   private:
    int repeats_ = 0;
  };

  CUTLASS_DEVICE bool rounds() const { return kMayRound && p_.rounds; }

  CUTLASS_DEVICE void produce() {
    if (cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&p_.q_map), cute::prefetch_tma_descriptor(&p_.k_map);
      if (!Ring::kIsTf32) cute::prefetch_tma_descriptor(&p_.v_map);
    }
    wait_for_previous_kernel();
    admit_next_kernel();
    if constexpr (kMayRound) {
      if (rounds()) {
        Rounding rounding(shared_, shared_.rounding);
        load_items(0, [&](auto& map, const Item& item, int position, char* to, uint64_t* full) {
          rounding.load(map, item, kRows, position, to, full);
        });
        if (cute::elect_one_sync()) rounding.finish();
        return;
      }
    }
    load_items(Ring::kRowsBytes,
               [](auto& map, const Item& item, int position, char* to, uint64_t* full) {
                 cute::SM90_TMA_LOAD_5D::copy(&map, full, sm90::kEvictNormal, to, 0, position,
                                              item.head, item.row, item.batch);
               });
  }

  /// `copy_rows` loads 64 positions of an item's rows, and adds `bytes` to the barrier's count.
  template <class CopyRows>
  CUTLASS_DEVICE void load_items(int bytes, CopyRows copy_rows) {
    Walk walk;
    do {
      if (cute::elect_one_sync())
        load(p_.order.item(walk.index, kRows, kQueryTiles), walk.slot, bytes, copy_rows);
      __syncwarp();
    } while (walk.advance(p_.order.items, shared_));
  }

  template <class CopyRows>
  CUTLASS_DEVICE void load(const Item& item, int slot, int bytes, CopyRows copy_rows) {
    auto load_rows = [&](const CUtensorMap& map, int position, char* to, uint64_t* full) {
      copy_rows(map, item, position, to, full);
    };
    bool is_masked = a_.is_masked();
    int query = item.query_tile * kTileQueries;
    ring_.wait_until_empty();
    shared_.destinations[slot] = {
        a_.out.data + a_.out.offset(item.batch, item.row, item.head, query), a_.rows - item.row,
        a_.queries - query};
    ring_.fill(kQueryTiles * bytes + is_masked * kRows * sizeof(RowSummary),
               [&](char* stage, char* mask, uint64_t* full) {
                 CUTLASS_PRAGMA_UNROLL
                 for (int i = 0; i < kQueryTiles; ++i) {
                   load_rows(p_.q_map, query + i * kTileQueries, stage + i * Ring::kRowsBytes,
                             full);
                 }
                 if (!is_masked) return;
                 cute::SM90_BULK_COPY_G2S::copy(p_.tiles.summary_at(item.batch, item.row), full,
                                                mask, kRows * sizeof(RowSummary));
               });
    CUTLASS_PRAGMA_NO_UNROLL
    for (int tile = 0; tile < p_.tiles.key_tiles; ++tile) {
      ring_.wait_until_empty();
      ring_.fill(Ring::kStageBytes - 2 * (Ring::kRowsBytes - bytes) + is_masked * Ring::kMaskBytes,
                 [&](char* stage, char* mask, uint64_t* full) {
                   load_rows(p_.k_map, tile * kTileKeys, stage, full);
                   cute::SM90_BULK_COPY_G2S::copy(
                       p_.tiles.bias_at(item.batch * a_.heads + item.head, tile, item.query_tile),
                       full, stage + Ring::kBias, kQueryTiles * kBiasTileBytes);
                   if constexpr (Ring::kIsTf32) {
                     cute::SM90_BULK_COPY_G2S::copy(
                         p_.tiles.values_at(item.batch * a_.heads + item.head, tile, item.row),
                         full, stage + Ring::kValues, kRows * Ring::kValueRowBytes);
                   } else {
                     load_rows(p_.v_map, tile * kTileKeys, stage + Ring::kValues, full);
                   }
                   if (!is_masked) return;
                   cute::SM90_BULK_COPY_G2S::copy(p_.tiles.mask_at(item.batch, tile, item.row),
                                                  full, mask, Ring::kMaskBytes);
                 });
    }
  }

  CUTLASS_DEVICE void consume(int warpgroup) {
    int row = warpgroup / kQueryTiles * kWarpgroupRows, tile = warpgroup % kQueryTiles;
    int failed_item = -1;
    Walk walk;
    do {
      int stage = ring_.acquire();
      const Destination& item = shared_.destinations[walk.slot];
      bool is_inside = __all_sync(~0u, (row < item.rows) & (tile * kTileQueries < item.queries));
      if (!is_inside || (walk.is_repeat() && walk.index != failed_item)) {
        ring_.release(stage), ring_.skip(p_.tiles.key_tiles);
        continue;
      }
      Rows rows(p_, ring_, stage, row, tile);
      bool is_done;
      if (std::is_same_v<Element, f16> || failed_item >= 0 || rows.mode() == Mode::shifted) {
        is_done = attend<Mode::shifted>(rows, warpgroup, walk.slot);
      } else if (rows.mode() == Mode::holes) {
        is_done = attend<Mode::holes>(rows, warpgroup, walk.slot);
      } else {
        is_done = attend<Mode::plain>(rows, warpgroup, walk.slot);
      }
      if (!is_done) failed_item = shared_.failed_items[warpgroup] = walk.index;
    } while (walk.advance(p_.order.items, shared_));
  }

  /// Gives false, and writes nothing, if the sums left their range.
  template <Mode kMode>
  CUTLASS_DEVICE bool attend(Rows& rows, int warpgroup, int slot) {
    rows.template attend<kMode>();
    if (kMode != Mode::shifted && any_in_warpgroup(warpgroup, !rows.is_in_range())) return false;
    rows.store(shared_.destinations[slot]);
    __syncwarp();  // or ptxas takes the whole loop for divergent
    return true;
  }

  static CUTLASS_DEVICE bool any_in_warpgroup(int warpgroup, bool own) {
    int any;
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.s32 %0, 1, 0, "
        "p; }"
        : "=r"(any)
        : "r"(1 + warpgroup), "r"(int{own}));
    return __any_sync(~0u, any);  // which tells ptxas that the warp agrees
  }

  const Params& p_;
  const Attention& a_;
  SharedStorage& shared_;
  Ring ring_;
};

}  // namespace cudakern::attention
