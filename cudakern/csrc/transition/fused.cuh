// The whole transition in one kernel, whose hidden values stay in registers.
//
// A warpgroup holds a tile's normalised rows and its output accumulators. For each chunk of 64
// hidden channels it runs the first layer, activates and rounds the result, and multiplies that by
// down. While one warpgroup activates, the others use the tensor cores. ring.cuh has the weights.
#pragma once

#include "core/activation.cuh"
#include "core/overlap.cuh"
#include "pairwise/held_rows.cuh"
#include "pairwise/stage.cuh"
#include "transition/ring.cuh"

namespace cudakern::transition {

/// A thread's share of 32 hidden channels: half of a fragment.
using Hidden = cute::array<float, kVec2s>;

CUTLASS_DEVICE void apply_activation(const Activation& activation, Hidden& values) {
  if (activation.kind == Activation::silu) {  // the usual one, in the fewest instructions
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) values[i] *= fast_logistic(values[i] * activation.exponent[0]);
  } else if (activation.is_curved()) {
    apply_curved_fast<kVec2s>(activation, values.data());
  } else {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;"
          : "+&f"(values[i])
          : "f"(activation.low), "f"(activation.high));
    }
  }
}

/// The second layer: its A operand for one chunk, and its accumulators.
///
/// In fp16, each hidden channel has a scale from down's weights. Each pair has one too, which falls
/// whenever a value would not fit, and takes the sums so far with it.
///
/// The operand waits in the registers, or if `kThreads` is not 1 in shared memory.
template <class Math, int kSteps, int kThreads>
class DownProduct {
  using Element = typename Math::Element;

 public:
  using Parked = uint4[4][kThreads];

  CUTLASS_DEVICE DownProduct(const Panel& panel, Parked& parked) : panel_(panel), parked_(parked) {
    if (!Math::kIsScaled && panel.is_biased) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSteps; ++i) totals_[i] = biases(constants(i));
    }
  }

  /// Takes the first or second half of a chunk.
  CUTLASS_DEVICE void set(int half, Hidden values, const char* scales) {
    if constexpr (Math::kIsScaled) fit(half, values, NormTable(scales).gains(half));
    for (int i : {0, 1}) vector(2 * half + i) = Vectors<Element>::narrow(&values[8 * i]);
  }

  CUTLASS_DEVICE void multiply(const ResidentWeights<Math>& weights, int stage) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) packed_[i] = vector(i);
    CUTLASS_PRAGMA_UNROLL
    for (Fragment& total : totals_) Math::Gpu::pin(total);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      weights.template start<1>(
          totals_[i], [&](int) { return cute::make_tuple(&packed_[0].x, stage * kSteps + i); });
    }
    CUTLASS_PRAGMA_UNROLL
    for (Fragment& total : totals_) weights.wait(total);
  }

  CUTLASS_DEVICE Fragment result(int step) const {
    Fragment values = totals_[step];
    if constexpr (Math::kIsScaled) {
      unscale(constants(step), values, {reciprocal(scales_[0]), reciprocal(scales_[1])});
    }
    return values;
  }

 private:
  static constexpr float kLimit = 0x1p15f;
  static constexpr int kExponentAfterFall = 10;  // later values may be 16 times as large

  CUTLASS_DEVICE const char* constants(int step) const {
    __builtin_assume(__isGlobal(panel_.constants.data));
    return panel_.constants.data + step * kConstantBytes;
  }

  CUTLASS_DEVICE uint4& vector(int i) {
    return kThreads > 1 ? parked_[i][thread_index()] : packed_[i];
  }

  CUTLASS_DEVICE void fit(int half, Hidden& values, const Group& channel_scales) {
    PerPair peaks{};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      values[i] *= channel_scales[i / 4 * 2 + i % 2];
      peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(values[i]));
    }
    bool overflows = fmaxf(peaks[0] * scales_[0], peaks[1] * scales_[1]) >= kLimit;
    if (__builtin_expect(__any_sync(~0u, overflows), false)) lower_scales(half, peaks);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) values[i] *= scales_[i / 2 % 2];
  }

  CUTLASS_DEVICE void lower_scales(int half, PerPair peaks) {
    PerPair ratios;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      float peak = max_over_lanes<4>(peaks[i]), old = scales_[i];
      if (peak * old >= kLimit) scales_[i] = Scale(peak, kExponentAfterFall).factor;
      ratios[i] = scales_[i] * reciprocal(old);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps * 2 * kVec2s; ++i) {
      totals_[i / (2 * kVec2s)][i % (2 * kVec2s)] *= ratios[i / 2 % 2];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < half * kVec2s / 2; ++i) {
      uint32_t& packed = (&vector(i / 4).x)[i % 4];
      float2 vec2 = widen_pair<Element>(packed);
      packed = round_pair<Element>(vec2.x * ratios[i % 2], vec2.y * ratios[i % 2]);
    }
  }

  const Panel& panel_;
  Slabs<kSteps> totals_{};
  Parked& parked_;
  uint4 packed_[4];
  PerPair scales_{0x1p126f, 0x1p126f};
};

/// kWidth is the most channels of x and of out that it takes.
template <class Math_, int kWidth_, int kWarpgroups_, int kStages_>
struct TransitionStage {
  using Math = Math_;
  using Element = typename Math::Element;
  using Params = transition::Params;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kStages = kStages_;
  using Ring = WeightRing<Math, kWidth, kStages, 4 * kWarpgroups>;
  static constexpr int kPanelBytes = Ring::kPanelBytes;

  static constexpr int kSteps = kWidth / kStepColumns;
  /// Beside the widest rows, the first layer's accumulator takes the last registers.
  using Down = DownProduct<Math, kSteps, is_wide(kWidth) ? kWarpgroups * kWarpgroupThreads : 1>;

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
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = rounds * p.tile_pieces.divisor; i > 0; --i) ring.acquire(), ring.release();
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
    auto rows = HeldRows<Math, kWidth>::of(x, p.eps, ring.weights, NoOp{});
    prefetch(p, scheduler, scheduler.next());
    Down down(p.down, shared.parked);

    CUTLASS_PRAGMA_NO_UNROLL
    for (int chunk = 0; chunk < p.chunks; ++chunk) {
      if (p.is_gated()) {
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          Fragment both = rows.project(ring.weights, ring.acquire());
          Hidden hidden = activated(p, both, 0);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kVec2s; ++i) hidden[i] *= both[kVec2s + i];
          down.set(half, hidden, ring.scales());
          ring.release();
        }
      } else {
        Fragment first = rows.project(ring.weights, ring.acquire());
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          Hidden hidden = activated(p, first, half);
          if (p.values.data) multiply_by_values(p, scheduler, 2 * chunk + half, hidden);
          down.set(half, hidden, ring.scales());
        }
        ring.release();
      }
      down.multiply(ring.weights, ring.acquire());
      ring.release();
    }

    PairCoord coord = recomputed_coord(scheduler);
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Fragment values = down.result(step);
      add_residual<Element, false>(p.residual, p.partition.grid, coord, step, values);
      store_step<Element, false>(p.out, p.partition.grid, coord, step, values);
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
    apply_activation(p.activation, hidden);
    return hidden;
  }

  static CUTLASS_DEVICE void multiply_by_values(const Params& p,
                                                const WarpgroupScheduler& scheduler, int group,
                                                Hidden& hidden) {
    PairPointers pointers(p.values, p.partition.grid, recomputed_coord(scheduler));
    with_access<Element, false>(p.values, [&](auto access) {
      CUTLASS_PRAGMA_UNROLL
      for (int second = 0; second < 2; ++second) {
        Group own = access.widen(access.fetch(pointers, second, group));
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) hidden[fragment_index(second, 0, i)] *= own[i];
      }
    });
  }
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
