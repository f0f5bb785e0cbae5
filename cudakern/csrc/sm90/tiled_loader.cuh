// Loader policy: fills a stage with plain tiles of A and B, by TMA.
//
// Which mode is contiguous and the cluster's shape are run-time values: both change only the boxes'
// coordinates. Blocks that share a tile each load a slice of every chunk's rows and multicast it.
// TMA fills whatever lies outside the tensor with zeros, so ragged edges need no code.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "sm90/tile_scheduler.cuh"
#include "sm90/tiling.cuh"

namespace cudakern::sm90 {

template <class Tiling>
class TiledLoader {
  using Element = typename Tiling::Element;

  /// The blocks that want the same tile of an operand.
  struct Sharers {
    int count, index;
    uint16_t mask;
  };

 public:
  using Params = LoaderParams;

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    cute::prefetch_tma_descriptor(&params.a.map);
    cute::prefetch_tma_descriptor(&params.b.map);
  }

  /// Calls `multiply` with the two operands' orders as compile-time constants.
  template <class Function>
  static CUTLASS_DEVICE void with_majors(const Params& params, Function&& multiply) {
    cute::C<Major::K> k;
    cute::C<Major::MN> mn;
    if (params.a.k_major) {
      params.b.k_major ? multiply(k, k) : multiply(k, mn);
    } else {
      params.b.k_major ? multiply(mn, k) : multiply(mn, mn);
    }
  }

  // A block's rank in its cluster is seat.m + seat.n * cluster.m.
  CUTLASS_DEVICE TiledLoader(const Params& params, Cluster cluster, Seat seat) : params_(params) {
    uint32_t row = ((1u << cluster.size()) - 1) / ((1u << cluster.m) - 1);
    uint32_t column = (1u << cluster.m) - 1;
    a_ = {cluster.n, seat.n, uint16_t(row << seat.m)};
    b_ = {cluster.m, seat.m, uint16_t(column << (seat.n * cluster.m))};
  }

  CUTLASS_DEVICE void load(const Work& work, int k_tile, Element* a, Element* b,
                           uint64_t* full) const {
    load_tile<Tiling::kM>(params_.a, a_, work, work.m * Tiling::kM, k_tile * Tiling::kK, a, full);
    load_tile<Tiling::kN>(params_.b, b_, work, work.n * Tiling::kN, k_tile * Tiling::kK, b, full);
  }

 private:
  template <int kExtent>
  static CUTLASS_DEVICE void load_tile(const OperandParams& operand, Sharers sharers,
                                       const Work& work, int mn, int k, Element* tile,
                                       uint64_t* full) {
    if (operand.k_major) {
      load_chunks<Tiling::kK, kExtent>(operand, sharers, work, k, mn, tile, full);
    } else {
      load_chunks<kExtent, Tiling::kK>(operand, sharers, work, mn, k, tile, full);
    }
  }

  template <int kColumns, int kRows>
  static CUTLASS_DEVICE void load_chunks(const OperandParams& operand, Sharers sharers,
                                         const Work& work, int column, int row, Element* tile,
                                         uint64_t* full) {
    constexpr int kWidth = chunk_width(kColumns);
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    int slice = (kRows >> (__ffs(sharers.count) - 1)) * sharers.index;
    int batch0 = work.batch[0] * operand.batch_steps[0];
    int batch1 = work.batch[1] * operand.batch_steps[1];
    auto for_each_chunk = [&](auto copy, auto... mask) {
      CUTLASS_PRAGMA_UNROLL
      for (int chunk = 0; chunk < kColumns / kWidth; ++chunk) {
        copy.copy(&operand.map, full, mask..., kHint, tile + (chunk * kRows + slice) * kWidth,
                  column + chunk * kWidth, row + slice, batch0, batch1);
      }
    };
    if (sharers.count > 1) {
      for_each_chunk(cute::SM90_TMA_LOAD_MULTICAST_4D{}, sharers.mask);
    } else {
      for_each_chunk(cute::SM90_TMA_LOAD_4D{});
    }
  }

  const Params& params_;
  Sharers a_, b_;
};

}  // namespace cudakern::sm90
