// Loader policy: fills a stage with rectangular tiles of A and B, by TMA.
//
// Which mode is contiguous and the cluster's shape are run-time values: both change only the boxes'
// coordinates. Blocks that share a tile each load a slice of every chunk's rows and multicast it.
//
// TMA fills what lies outside a tensor with zeros, which a ragged K relies on. But a box that
// crosses the edge is slow, above all when many blocks load one. So the last tile along M or N has
// smaller boxes, and its slices overlap rather than overhang. The rest of its stage keeps old bits,
// which affect only outputs that are never stored.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "sm90/tile_scheduler.cuh"
#include "sm90/tiling.cuh"

namespace cudakern::sm90 {

/// A stage of B may hold several terms of each value, a chunk each. Its K in memory is as many
/// times as long as the chunks that are loaded.
template <class Tiling, int kTermsOfB = 1>
class TiledLoader {
  using Element = typename Tiling::Element;

 protected:
  /// This block's share of the loads of one tile of an operand.
  template <int kExtent, int kTerms>
  class Operand {
   public:
    /// `mask` has the blocks that need the same tile, and `index` is this block's number among
    /// them.
    CUTLASS_DEVICE Operand(const OperandParams& params, const Work& work, int tile, int tile_rows,
                           int index, uint16_t mask)
        : boxes(tile < params.last_tile ? &params.whole : &params.last),
          // A block that only completes a cluster repeats the last tile.
          first_row(min(tile, params.last_tile) * tile_rows),
          batch{work.batch[0] * params.batch_steps[0], work.batch[1] * params.batch_steps[1]},
          policy_(params.policy),
          k_major_(sizeof(Element) == 1 || kTerms > 1 || params.k_major),
          mask_(mask),
          slice_(min(index * boxes->slice_rows, boxes->last_slice)),
          chunks_(boxes->chunks) {}

    CUTLASS_DEVICE void load(int k, Element* stage, uint64_t* full) const {
      constexpr int kWidest = 128 / sizeof(Element);
      if (k_major_) {
        load_chunks<Tiling::kK * kTerms, kExtent, kWidest>(k * (kTerms > 1 ? chunks_ : 1),
                                                           first_row, stage, full);
      } else {
        load_chunks<kExtent, Tiling::kK, sizeof(Element) == 2 ? chunk_width(kExtent) : kWidest>(
            first_row, k, stage, full);
      }
    }

    const TileLoad* boxes;
    int first_row, batch[2];

   private:
    template <int kColumns, int kRows, int kWidth>
    CUTLASS_DEVICE void load_chunks(int column, int row, Element* stage, uint64_t* full) const {
      auto for_each_chunk = [&](auto tma, auto... mask) {
        CUTLASS_PRAGMA_UNROLL
        for (int chunk = 0; chunk < kColumns / kWidth; ++chunk) {
          if (chunk > 0 && chunk >= chunks_) break;
          tma.copy(&boxes->map, full, mask..., policy_, stage + (chunk * kRows + slice_) * kWidth,
                   column + chunk * kWidth, row + slice_, batch[0], batch[1]);
        }
      };
      if (mask_ & (mask_ - 1)) {
        for_each_chunk(cute::SM90_TMA_LOAD_MULTICAST_4D{}, mask_);
      } else {
        for_each_chunk(cute::SM90_TMA_LOAD_4D{});
      }
    }

    const uint64_t& policy_;
    bool k_major_;
    uint16_t mask_;
    int slice_, chunks_;
  };

 public:
  using Params = LoaderParams;
  static constexpr int kProducers = 1;
  static constexpr bool kMayConvert = false;

  struct Stages {
    alignas(1024) Element a[Tiling::kStages][Tiling::kM * Tiling::kK];
    alignas(1024) Element b[Tiling::kStages][Tiling::kN * Tiling::kK * kTermsOfB];
  };

  static CUTLASS_DEVICE auto stage_count(const Params&) { return cute::Int<Tiling::kStages>{}; }

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    auto descriptors = [](const OperandParams& operand) {
      if (operand.last_tile > 0) cute::prefetch_tma_descriptor(&operand.whole.map);
      cute::prefetch_tma_descriptor(&operand.last.map);
    };
    descriptors(params.a);
    descriptors(params.b);
  }

  /// Calls `mainloop(rounds, issue)`, where `issue(stage, round, is_first, accumulator)` starts one
  /// round's wgmmas. Each pair of operand orders has a mainloop of its own.
  template <class Function>
  static CUTLASS_DEVICE void with_mainloop(const Params& params, Stages& stages, int consumer,
                                           Function&& mainloop) {
    static_assert(sizeof(Element) == 2, "only 16-bit wgmma takes operands in either order");
    if (params.a.k_major) {
      params.b.k_major ? with_majors<Major::K, Major::K>(stages, consumer, mainloop)
                       : with_majors<Major::K, Major::MN>(stages, consumer, mainloop);
    } else {
      params.b.k_major ? with_majors<Major::MN, Major::K>(stages, consumer, mainloop)
                       : with_majors<Major::MN, Major::MN>(stages, consumer, mainloop);
    }
  }

  /// A loader serves one item of work. B's tiles are `b_rows` apart.
  CUTLASS_DEVICE TiledLoader(const Params& params, const Work& work, Cluster cluster,
                             ClusterCoord cluster_coord, int b_rows = Tiling::kN)
      : work_(work),
        a_(params.a, work, work.m, Tiling::kM, cluster_coord.n, cluster_coord.row_mask(cluster)),
        b_(params.b, work, work.n, b_rows, cluster_coord.m, cluster_coord.column_mask(cluster)) {}

  /// `acquire(bytes)` waits for the next stage. The bytes count those from other blocks too.
  template <class Acquire>
  CUTLASS_DEVICE void load(int, Stages& stages, Acquire&& acquire) const {
    int bytes = a_.boxes->bytes + b_.boxes->bytes;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int k = 0; k < work_.k_tiles; ++k) {
      auto [stage, full] = acquire(bytes);
      a_.load((work_.first_k_tile + k) * Tiling::kK, stages.a[stage], full);
      b_.load((work_.first_k_tile + k) * Tiling::kK, stages.b[stage], full);
    }
  }

 protected:
  /// wgmma's descriptors of A, (Mma, Pass, Step, Stage), and of B, (Mma, 1, Step, Stage).
  template <Major kMajorA, Major kMajorB, class Mma>
  static CUTLASS_DEVICE auto descriptors(const Mma& mma, Stages& stages, int consumer) {
    using namespace cute;
    // A whole warpgroup has the same descriptors, so this takes its first thread's.
    auto slice = mma.get_slice(consumer % Tiling::kConsumersPerTile * kWarpgroupThreads);
    auto tile_a = make_tensor(make_smem_ptr(stages.a[0]),  // (M, K, Stage)
                              typename Tiling::template LayoutA<kMajorA>{});
    auto tile_b = make_tensor(make_smem_ptr(stages.b[0]),  // (N, K, Stage)
                              typename Tiling::template LayoutB<kMajorB>{});
    return std::pair{slice.make_fragment_A(slice.partition_A(tile_a)),
                     slice.make_fragment_B(slice.partition_B(tile_b))};
  }

  /// The mainloop in which the tensor cores accumulate all of a tile's K.
  template <Major kMajorA, Major kMajorB, class Function,
            class Mma = typename Tiling::template Mma<kMajorA, kMajorB>>
  static CUTLASS_DEVICE void with_majors(Stages& stages, int consumer, Function& mainloop,
                                         Mma mma = {}) {
    using namespace cute;
    auto both = descriptors<kMajorA, kMajorB>(mma, stages, consumer);
    auto a = both.first;
    auto b = both.second;
    mma.accumulate_ = GMMA::ScaleOut::Zero;
    mainloop(Int<1>{}, [&](int stage, int, bool, auto& accumulator) {
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < size<2>(a); ++step) {
        gemm(mma, a(_, _, step, stage), b(_, _, step, stage), accumulator);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
    });
  }

  const Work& work_;
  Operand<Tiling::kM, 1> a_;
  Operand<Tiling::kN, kTermsOfB> b_;
};

}  // namespace cudakern::sm90
