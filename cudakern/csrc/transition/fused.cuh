// The whole transition in one kernel, whose hidden values stay in registers.
//
// A warpgroup holds a tile's normalised rows and its output accumulators. For each chunk of 64
// hidden channels it runs the first layer, activates and rounds the result, and multiplies that by
// down. While one warpgroup activates, the others use the tensor cores. pairwise/ring.cuh has the
// weights.
#pragma once

#include "core/activation.cuh"
#include "core/overlap.cuh"
#include "pairwise/ring.cuh"
#include "pairwise/stage.cuh"
#include "transition/exact.cuh"
#include "transition/fused.hpp"

namespace cudakern::transition {

template <int kTerms>
CUTLASS_DEVICE void apply_activation(const Activation& activation, Hidden& values) {
  if (activation.kind == Activation::silu) {  // the usual one, in the fewest instructions
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) values[i] *= sigmoid<kTerms>(values[i]);
  } else if (activation.kind == Activation::sigmoid) {  // an attention's gate
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) values[i] = sigmoid<kTerms>(values[i]);
  } else if (activation.is_curved() && kTerms == 1) {
    apply_curved_fast<kVec2s>(activation, values.data());
  } else if (activation.is_curved()) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      float x = values[0];
      CUTLASS_PRAGMA_UNROLL
      for (int j = 1; j < kVec2s; ++j)
        values[j - 1] = values[j];  // indexing would use local memory
      values.back() =
          x * Gate<float>::at(activation.kind, x, [](float y) { return expf(y); }).value;
    }
  } else {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;"
          : "+&f"(values[i])
          : "f"(activation.low), "f"(activation.high));
    }
  }
}

/// As in fused.hpp.
struct PieceOrder {
  using Params = transition::Params;

  template <class Loader>
  static CUTLASS_DEVICE void load(const Params& p, int piece, Loader loader) {
    int part, pieces = p.chunk_pieces.divisor - Loader::kStepPieces;
    p.chunk_pieces(loader.chunk, part, piece);
    if (part >= pieces) return loader.slabs(p.down, part - pieces);
    loader.scales = &p.down;
    loader.step(p.first, loader.chunk * pieces + part);
  }
};

/// kWidth is the most channels of x and of out that it takes.
template <class Math_, int kWidth_, int kWarpgroups_, int kStages_>
struct TransitionStage {
  using Math = Math_;
  using Element = typename Math::Element;
  using Params = transition::Params;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kStages = kStages_;
  using Ring = WeightRing<Math, kWidth, kStages, 4 * kWarpgroups, PieceOrder>;
  static constexpr int kPanelBytes = Ring::kPanelBytes;

  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr bool kIsExact = Math::kTerms > 1;
  using Rows = std::conditional_t<kIsExact, ExactRows<Math, kWidth>, HeldRows<Math, kWidth>>;
  using Down = std::conditional_t<kIsExact, ExactDownProduct<Math, kWidth, kThreads>,
                                  DownProduct<Math, kWidth, kThreads>>;

  struct SharedStorage {
    alignas(1024) typename Ring::SharedStorage ring;
    typename Down::Parked parked;
  };

  static CUTLASS_DEVICE void run(const Params& p, SharedStorage& shared) {
    WarpgroupScheduler scheduler(p.partition, kWarpgroups);
    scheduler.prefetch(p.x, scheduler.tile);
    wait_for_previous_kernel();
    admit_next_kernel();
    prefetch(p, scheduler, scheduler.tile);
    // The block's first warpgroup has the most tiles.
    int rounds = (p.partition.grid.tiles - 1 - blockIdx.x) / scheduler.stride + 1;
    Ring ring(p, shared.ring, rounds);

    for (; rounds > 0 && scheduler.has(scheduler.tile); --rounds) {
      transform(p, scheduler, ring, shared);
      scheduler.tile = scheduler.next();
    }
    ring.skip(rounds);
  }

 private:
  static CUTLASS_DEVICE void prefetch(const Params& p, const WarpgroupScheduler& scheduler,
                                      int tile) {
    scheduler.prefetch(p.x, tile);
    if (p.values.data) scheduler.prefetch(p.values, tile);
  }

  static CUTLASS_DEVICE void transform(const Params& p, const WarpgroupScheduler& scheduler,
                                       Ring& ring, SharedStorage& shared) {
    PairPointers x(p.x, p.partition.grid, scheduler.coord(scheduler.tile));
    auto rows = Rows::of(x, p.eps, ring.weights, NoOp{});
    prefetch(p, scheduler, scheduler.next());
    Down down(p.down, shared.parked);

    CUTLASS_PRAGMA_NO_UNROLL
    for (int chunk = 0; chunk < p.chunks; ++chunk) {
      if (p.is_gated) {
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          Fragment both = project(rows, ring);
          Hidden hidden = activated(p, both, 0);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kVec2s; ++i) hidden[i] *= both[kVec2s + i];
          down.set(half, hidden, ring.scales());
          ring.release();
        }
      } else {
        Values values(p, scheduler, chunk);
        Fragment first = project(rows, ring);
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          Hidden hidden = activated(p, first, half);
          if (p.values.data) values.multiply(half, hidden);
          down.set(half, hidden, ring.scales());
        }
        ring.release();
      }
      down.multiply(ring);
      ring.release();
    }

    store(p, recomputed_coord(scheduler), down);
  }

  static CUTLASS_DEVICE Fragment project(Rows& rows, Ring& ring) {
    if constexpr (kIsExact) {
      return rows.project(ring);
    } else {
      return rows.project(ring.weights, ring.acquire());
    }
  }

  /// Two steps at a time, so that the residual's loads are in flight together.
  static CUTLASS_DEVICE void store(const Params& p, const PairCoord& coord, Down& down) {
    constexpr int kCount = cute::min(Down::kSteps, 2), kEach = 2 * kVec2s;
    const Grid& grid = p.partition.grid;
    PerPair mask{1, 1};
    if (p.mask.data) {
      for (int i : {0, 1})
        mask[i] = read<float>(p.mask, coord.offset(grid, p.mask, pair_in_warp(i)));
    }
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < Down::kSteps; first += kCount) {
      Slabs<kCount> sums;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] = down.result(first + i);
      apply_dropout<Element>(p.dropout, grid, coord, first, sums);
      if (p.residual.data) {
        with_access<Element, false>(p.residual, [&](auto access) {
          auto x = load_slabs<kCount>(access, PairPointers(p.residual, grid, coord), NoOp{}, first);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kCount * kEach; ++i) {
            sums[i / kEach][i % kEach] =
                sums[i / kEach][i % kEach] * mask[i / 2 % 2] + x[i / kEach][i % kEach];
          }
        });
      } else if (p.mask.data) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kCount * kEach; ++i) sums[i / kEach][i % kEach] *= mask[i / 2 % 2];
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i)
        store_step<Element, false>(p.out, grid, coord, first + i, sums[i]);
    }
  }

  /// It takes fewer registers than keeping it would.
  static CUTLASS_DEVICE PairCoord recomputed_coord(const WarpgroupScheduler& scheduler) {
    int tile = scheduler.tile;
    asm volatile("" : "+r"(tile));
    return scheduler.coord(tile);
  }

  static CUTLASS_DEVICE Hidden activated(const Params& p, const Fragment& values, int half) {
    Hidden hidden;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) hidden[i] = values[half * kVec2s + i];
    apply_activation<Math::kTerms>(p.activation, hidden);
    return hidden;
  }

  /// A chunk of the values, if there are any. If the registers allow it, they load while the gates
  /// are computed.
  class Values {
    static constexpr bool kIsEarly = !Math::kIsScaled && !is_wide(kWidth);
    using Early = Vectors<Element>;

   public:
    CUTLASS_DEVICE Values(const Params& p, const WarpgroupScheduler& scheduler, int chunk)
        : p_(p), scheduler_(scheduler), chunk_(chunk) {
      if (!kIsEarly || !p.values.data) return;
      PairPointers own = pointers();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) early_[i] = Early::fetch(own, i % 2, 2 * chunk + i / 2);
    }

    CUTLASS_DEVICE void multiply(int half, Hidden& hidden) const {
      if constexpr (kIsEarly) {
        multiply<Early>(&early_[2 * half], hidden);
      } else {
        PairPointers own = pointers();
        with_access<Element, false>(p_.values, [&](auto access) {
          using Access = decltype(access);
          int group = 2 * chunk_ + half;
          typename Access::Bits bits[] = {Access::fetch(own, 0, group),
                                          Access::fetch(own, 1, group)};
          multiply<Access>(bits, hidden);
        });
      }
    }

   private:
    template <class Access>
    static CUTLASS_DEVICE void multiply(const typename Access::Bits* bits, Hidden& hidden) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kVec2s; ++i) {
        hidden[fragment_index(i / 8, 0, i % 8)] *= Access::widen(bits[i / 8])[i % 8];
      }
    }

    CUTLASS_DEVICE PairPointers pointers() const {
      return {p_.values, p_.partition.grid, recomputed_coord(scheduler_)};
    }

    const Params& p_;
    const WarpgroupScheduler& scheduler_;
    int chunk_;
    typename Early::Bits early_[4];
  };
};

template <class Variant, int kSharedBytes>
const Kernel& fused_kernel() {
  using Stage = typename Variant::Stage;
  static_assert(sizeof(typename Stage::SharedStorage) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernel");
  static const FusedTransition kernel({format_of<typename Stage::Math>(), Stage::kWidth,
                                       Stage::kStages, stage_of<Variant, Stage>()});
  return kernel;
}

}  // namespace cudakern::transition
