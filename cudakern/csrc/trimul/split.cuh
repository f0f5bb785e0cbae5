// The fp32-class contraction: the Hopper skeleton on operands that are two fp16 terms each.
//
// Tensor cores truncate as they add, which over a long K costs more than fp32 does. So a tile is
// handed to the skeleton in pieces: all of low * high, high * high in short runs of K, and all of
// high * low. The epilogue adds each piece to a total of its own, and stores after the last.
#pragma once

#include "core/driver.hpp"
#include "core/element.cuh"
#include "sm90/persistent.cuh"
#include "sm90/tile_store.cuh"
#include "sm90/tiled_loader.cuh"
#include "trimul/params.hpp"

namespace cudakern::trimul {

/// Work::split is the product: an index into SplitLoaderParams::terms.
struct Split {
  using Tiling =
      sm90::Tiling<f16, cute::Shape<cute::Int<kSplitTile>, cute::Int<kSplitTile>, cute::_64>,
                   sm90::Schedule::coop, 6>;

  class Scheduler {
    static constexpr int kRunTiles = 2;

   public:
    using Params = sm90::SchedulerParams;

    CUTLASS_DEVICE Scheduler(const Params& params, sm90::Cluster cluster, sm90::Seat seat)
        : tiles_(params, cluster, seat), runs_((params.k_tiles_per_split - 1) / kRunTiles + 1) {}

    CUTLASS_DEVICE bool has_work() const { return tiles_.has_work(); }
    CUTLASS_DEVICE bool is_last() const { return tiles_.is_last() && piece_ > runs_; }

    CUTLASS_DEVICE void advance() {
      if (piece_++ <= runs_) return;
      piece_ = 0;
      tiles_.advance();
    }

    CUTLASS_DEVICE sm90::Work work() const {
      sm90::Work work = tiles_.work();
      work.split = (piece_ > 0) + (piece_ > runs_);
      if (work.split == 1) {
        work.first_k_tile = (piece_ - 1) * kRunTiles;
        work.k_tiles = min(kRunTiles, work.k_tiles - work.first_k_tile);
      }
      return work;
    }

   private:
    sm90::TileScheduler tiles_;
    int runs_, piece_ = 0;
  };

  struct Loader : sm90::TiledLoader<Tiling> {
    using Base = sm90::TiledLoader<Tiling>;
    using Params = SplitLoaderParams;

    CUTLASS_DEVICE Loader(const Params& params, const sm90::Work& work, sm90::Cluster cluster,
                          sm90::Seat seat)
        : Base(params.terms[work.split], work, cluster, seat) {}

    static CUTLASS_DEVICE void prefetch(const Params& params) { Base::prefetch(params.terms[0]); }

    static CUTLASS_DEVICE auto stage_count(const Params&) { return cute::Int<Tiling::kStages>{}; }

    template <class Function>
    static CUTLASS_DEVICE void with_product(const Params& params, Stages& stages, int consumer,
                                            Function&& multiply) {
      Base::with_product(params.terms[0], stages, consumer, multiply);
    }
  };

  class Epilogue : public sm90::TileStore<Tiling, 0> {
   public:
    using Base = sm90::TileStore<Tiling, 0>;
    using Base::Base;

    CUTLASS_DEVICE void store(const sm90::Work& work, Tiling::Accumulator& sums, Fetched) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < cute::size(sums); ++i) {
        totals_(i) = work.split == 0 ? sums(i) : totals_(i) + sums(i);
      }
      if (work.split == 2) write(place_of(work), totals_);
    }

   private:
    Tiling::Accumulator totals_;
  };

  static const Entry* entry() {
    static const Entry entry(sm90::persistent_kernel<Split>, sizeof(sm90::Skeleton<Split>::Shared));
    return &entry;
  }
};

}  // namespace cudakern::trimul
