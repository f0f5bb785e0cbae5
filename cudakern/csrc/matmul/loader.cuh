// Loader policy: extends sm90::TiledLoader with a gated or narrowed B, and the mainloop of each
// Arithmetic.
//
// A gated tile of B has the gate's rows and then the same rows of up, from a tensor map each. So a
// thread's accumulator holds both factors of its results, and the weights need no interleaving.
#pragma once

#include "matmul/narrow_wgmma.cuh"
#include "matmul/register_operand.cuh"
#include "matmul/stage_terms.cuh"
#include "matmul/stage_transpose.cuh"
#include "sm90/tiled_loader.cuh"

namespace cudakern::matmul {

template <class Tiling>
class Loader : public sm90::TiledLoader<Tiling, terms(Tiling::kArithmetic)> {
  using Base = sm90::TiledLoader<Tiling, terms(Tiling::kArithmetic)>;
  using Element = typename Tiling::Element;
  static constexpr auto kK = sm90::Major::K;

 public:
  using Params = LoaderParams;
  using typename Base::Stages;
  static constexpr bool kMayConvert = Tiling::kArithmetic == Arithmetic::tf32x3;

  static CUTLASS_DEVICE bool converts(const Params& params) { return params.splits_terms; }

  template <int kThreads>
  static CUTLASS_DEVICE void convert(Stages& stages, int stage, int thread) {
    split_stage<Tiling::kN * Tiling::kK, kThreads>(stages.b[stage], thread);
  }

  static CUTLASS_DEVICE auto stage_count(const Params&) { return cute::Int<Tiling::kStages>{}; }

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    Base::prefetch(params);
    if (!is_gated(params)) return;
    if (params.b.last_tile > 0) cute::prefetch_tma_descriptor(&params.up_whole.map);
    cute::prefetch_tma_descriptor(&params.up_last.map);
  }

  template <class Function>
  static CUTLASS_DEVICE void with_mainloop(const Params& params, Stages& stages, int consumer,
                                           Function&& mainloop) {
    if constexpr (sizeof(Element) == 2) {
      constexpr int kFewest = fewest_columns(Tiling::kArithmetic, Tiling::kM, Tiling::kN);
      with_columns<kFewest>(params, stages, consumer, mainloop);
    } else if constexpr (sizeof(Element) == 4) {
      RegisterOperand<Tiling> a(stages.a, consumer);
      typename Tiling::template KMajorMma<Element, Element> mma;
      auto b = Base::template descriptors<kK, kK>(mma, stages, consumer).second;
      if constexpr (Tiling::kArithmetic == Arithmetic::tf32x3) {
        a.with_three_products(params.a.k_major, b, mainloop);
      } else {
        auto make_k_major = [&, is_k_major = params.b.k_major](int stage) {
          if constexpr (can_transpose(Tiling::kArithmetic, Tiling::kN)) {
            if (!is_k_major) transpose_stage<Tiling>(stages.b[stage], consumer);
          }
        };
        params.a.k_major ? with_types<Element, Element>(stages, consumer, mainloop)
                         : a.with_one_product(b, mainloop, make_k_major);
      }
    } else if constexpr (Tiling::kArithmetic == Arithmetic::i8) {
      with_types<i8, i8>(stages, consumer, mainloop);
    } else if (params.a_is_e5m2) {
      params.b_is_e5m2 ? with_types<e5m2, e5m2>(stages, consumer, mainloop)
                       : with_types<e5m2, e4m3>(stages, consumer, mainloop);
    } else {
      params.b_is_e5m2 ? with_types<e4m3, e5m2>(stages, consumer, mainloop)
                       : with_types<e4m3, e4m3>(stages, consumer, mainloop);
    }
  }

  CUTLASS_DEVICE Loader(const Params& params, const sm90::Work& work, sm90::Cluster cluster,
                        sm90::ClusterCoord cluster_coord)
      : Base(params, work, cluster, cluster_coord, params.tile_columns), params_(params) {}

  template <class Acquire>
  CUTLASS_DEVICE void load(int producer, Stages& stages, Acquire&& acquire) const {
    if (!is_gated(params_)) return Base::load(producer, stages, acquire);
    const sm90::Work& work = this->work_;
    auto up = this->b_;
    up.boxes = work.n < params_.b.last_tile ? &params_.up_whole : &params_.up_last;
    int bytes = this->a_.boxes->bytes + 2 * up.boxes->bytes;
    int end = (work.first_k_tile + work.k_tiles) * Tiling::kK;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int k = work.first_k_tile * Tiling::kK; k < end; k += Tiling::kK) {
      auto [stage, full] = acquire(bytes);
      this->a_.load(k, stages.a[stage], full);
      this->b_.load(k, stages.b[stage], full);
      up.load(k, stages.b[stage] + Tiling::kN / 2 * (128 / sizeof(Element)), full);
    }
  }

 private:
  static CUTLASS_DEVICE bool is_gated(const Params& params) {
    return can_gate(Tiling::kArithmetic, Tiling::kN) && params.is_gated;
  }

  /// Finds the mainloop for the tile's width, from kColumns up.
  template <int kColumns, class Function>
  static CUTLASS_DEVICE void with_columns(const Params& params, Stages& stages, int consumer,
                                          Function& mainloop) {
    if constexpr (kColumns == Tiling::kN) {
      Base::with_mainloop(params, stages, consumer, mainloop);
    } else if (params.tile_columns != kColumns || is_gated(params)) {
      with_columns<kColumns + kColumnStep>(params, stages, consumer, mainloop);
    } else if (params.a.k_major) {
      with_first_columns<kColumns, kK>(stages, consumer, mainloop);
    } else {
      with_first_columns<kColumns, sm90::Major::MN>(stages, consumer, mainloop);
    }
  }

  /// A narrower wgmma takes the same descriptors, and the first of each pass's accumulators.
  template <int kColumns, sm90::Major kMajorA, class Function>
  static CUTLASS_DEVICE void with_first_columns(Stages& stages, int consumer, Function& mainloop) {
    using namespace cute;
    auto both = Base::template descriptors<kMajorA, kK>(
        typename Tiling::template Mma<kMajorA, kK>{}, stages, consumer);
    auto a = both.first;
    auto b = both.second;
    bool accumulates = false;
    mainloop(Int<1>{}, [&](int stage, int, bool, auto& accumulator) {
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < size<2>(a); ++step) {
        CUTLASS_PRAGMA_UNROLL
        for (int pass = 0; pass < Tiling::kPasses; ++pass) {
          narrow_wgmma<Element, kColumns, kMajorA != kK>(
              a(0, pass, step, stage), b(0, 0, step, stage), accumulates, &accumulator(0, pass, 0));
        }
        accumulates = true;
      }
    });
  }

  template <class A, class B, class Function>
  static CUTLASS_DEVICE void with_types(Stages& stages, int consumer, Function& mainloop) {
    typename Tiling::template KMajorMma<A, B> mma;
    if constexpr (Tiling::kPromotes) {
      with_promotion(stages, consumer, mainloop, mma);
    } else {
      Base::template with_majors<kK, kK>(stages, consumer, mainloop, mma);
    }
  }

  /// Each pass of a stage starts by adding the previous pass's result to its total, while the other
  /// consumer uses the tensor cores. Tiling::final_values() adds the last result.
  template <class Function, class Mma>
  static CUTLASS_DEVICE void with_promotion(Stages& stages, int consumer, Function& mainloop,
                                            Mma mma) {
    using namespace cute;
    constexpr int kPasses = Tiling::kPasses;
    auto both = Base::template descriptors<kK, kK>(mma, stages, consumer);
    auto a = both.first;
    auto b = both.second;
    mainloop(Int<1>{}, [&](int stage, int, bool, auto& accumulator) {
      auto latest = accumulator(_, kPasses, 0);
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass > 0) warpgroup_commit_batch();
        warpgroup_wait<0>();
        warpgroup_fence_operand(latest);
        Tiling::promote(accumulator, (pass + kPasses - 1) % kPasses);
        warpgroup_fence_operand(accumulator);
        warpgroup_arrive();

        mma.accumulate_ = GMMA::ScaleOut::Zero;
        CUTLASS_PRAGMA_UNROLL
        for (int step = 0; step < size<2>(a); ++step) {
          gemm(mma, a(_, pass, step, stage), b(_, 0, step, stage), latest);
          mma.accumulate_ = GMMA::ScaleOut::One;
        }
      }
    });
  }

  const Params& params_;
};

}  // namespace cudakern::matmul
