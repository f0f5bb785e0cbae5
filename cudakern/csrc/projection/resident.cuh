// outputs[i] = layers[i](norm(x)), with the layers' weights resident in shared memory.
//
// A warpgroup normalises a tile of x in registers. Each step is 64 channels of one output, which go
// from registers directly to global memory.
//
//   | matrices, staged pairs ->   <- constants, table | loaded |
#pragma once

#include "core/overlap.cuh"
#include "pairwise/held_rows.cuh"
#include "pairwise/stage.cuh"
#include "pairwise/streamed_rows.cuh"
#include "projection/resident.hpp"
#include "projection/staged_pairs.cuh"

namespace cudakern::projection {

/// Predicated in PTX, since the compiler would jump around each store.
template <class Stored>
CUTLASS_DEVICE void store_element(char* at, Stored value, bool is_wanted) {
  if constexpr (sizeof(Stored) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(at),
                 "h"(value.raw()), "r"(int{is_wanted}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(at),
                 "f"(value), "r"(int{is_wanted}));
  }
}

/// kWidth is the most channels of x that it takes. Two terms do not fit in registers, so they are
/// streamed.
template <class Math_, int kWidth_, int kWarpgroups_, int kPanelBytes_>
struct ProjectionStage {
  using Math = Math_;
  using Gpu = typename Math::Gpu;
  using Params = projection::Params;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  static constexpr bool kIsStreamed = Math::kTerms > 1;
  using Rows = std::conditional_t<kIsStreamed, StreamedRows<Math>, HeldRows<Math, kWidth>>;

  struct SharedStorage {
    alignas(1024) char panel[kPanelBytes];
    typename Gpu::Barrier loaded;
  };

  static CUTLASS_DEVICE void run(const Params& p, SharedStorage& shared) {
    if (threadIdx.x == 0) Gpu::initialise(shared.loaded, 1), Gpu::fence_barrier_init();
    sync_and_prefetch_params(p);
    WarpgroupScheduler scheduler(p.partition, kWarpgroups);
    char *low = shared.panel, *high = low + kPanelBytes;
    ResidentWeights<Math> weights(p.panel, scheduler.range(p.panel.steps), low, high);
    // The first tiles of x reach L2 while the weights are packed.
    scheduler.prefetch(p.x, scheduler.tile), scheduler.prefetch(p.x, scheduler.next());
    wait_for_previous_kernel();
    admit_next_kernel();
    Gpu::load_all(weights, shared.loaded);

    if constexpr (!kIsStreamed && !is_wide(kWidth)) {  // wide rows leave it no registers
      if (p.x.element_bytes == 2 && high - low >= 4 * kWarpgroups * Staged::kWarpBytes) {
        return run_staged(p, shared, scheduler, weights, Staged(low));
      }
    }
    for (; scheduler.has(scheduler.tile); scheduler.tile = scheduler.next()) {
      PairCoord coord = scheduler.coord(scheduler.tile);
      auto rows = Rows::of(PairPointers(p.x, p.partition.grid, coord), p.eps, weights,
                           [&](auto) { Gpu::wait_for_weights(shared.loaded); });
      scheduler.prefetch(p.x, scheduler.next());
      project(p, coord, weights, rows);
    }
  }

 private:
  using Staged = StagedPairs<typename Math::Element, kWidth>;

  static CUTLASS_DEVICE void run_staged(const Params& p, SharedStorage& shared,
                                        WarpgroupScheduler& scheduler,
                                        const ResidentWeights<Math>& weights, Staged staged) {
    auto request = [&](int tile) {
      if (scheduler.has(tile)) staged.request(p.x, p.partition.grid, scheduler.coord(tile));
    };
    request(scheduler.tile);
    Gpu::wait_for_weights(shared.loaded);
    for (; scheduler.has(scheduler.tile); scheduler.tile = scheduler.next()) {
      auto slabs = staged.take();
      request(scheduler.next());
      bool may_be_small = normalise<!is_wide(kWidth)>(slabs, p.x, p.eps).has_tiny_variance;
      Rows rows(slabs, may_be_small, NormTable(weights.table()), NoOp{});
      project(p, scheduler.coord(scheduler.tile), weights, rows);
    }
  }

  static CUTLASS_DEVICE void project(const Params& p, const PairCoord& coord,
                                     const ResidentWeights<Math>& weights, Rows& rows) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < weights.range.count; ++i) {
      store(p, coord, weights.range.first + i, rows.project(weights, i));
    }
  }

  static CUTLASS_DEVICE void store(const Params& p, const PairCoord& coord, int step,
                                   const Fragment& values) {
    int layer = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 1; i < kMaxLayers; ++i) layer += step >= p.first_steps[i];
    const PairTensor& output = p.outputs[layer];
    const Grid& grid = p.partition.grid;
    step -= p.first_steps[layer];
    if (output.vectors)
      return store_step<typename Math::Element, false>(output, grid, coord, step, values);
    if (output.dtype == DType::f32) return store_elements<f32>(output, grid, coord, step, values);
    if (output.dtype == DType::f16) return store_elements<f16>(output, grid, coord, step, values);
    store_elements<bf16>(output, grid, coord, step, values);
  }

  /// At any stride. The channels are in their own order, so a bias of few heads takes few stores.
  template <class Stored>
  static CUTLASS_DEVICE void store_elements(const PairTensor& output, const Grid& grid,
                                            const PairCoord& coord, int step,
                                            const Fragment& values) {
    PairPointers pointers(output, grid, coord);
    int remaining = output.width - step * kStepColumns, own = 2 * quad_lane();
    int64_t offset = (step * kStepColumns + own) * output.channel;
    int limits[2];  // of the channels that this thread writes, from its first one on
    for (int i : {0, 1}) limits[i] = coord.is_inside(grid, pair_in_warp(i)) ? remaining - own : 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) {
      int second = i / 2 % 2, channel = i / 4 * 8 + i % 2;
      if (i % 8 == 0 && channel >= remaining) return;
      store_element(pointers.starts[second] + offset + channel * output.channel, Stored(values[i]),
                    channel < limits[second]);
    }
  }
};

template <class Variant, int kSharedBytes>
const Kernel& projection_kernel() {
  using Stage = typename Variant::Stage;
  static_assert(sizeof(typename Stage::SharedStorage) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernel");
  static const ResidentProjection kernel({format_of<typename Stage::Math>(), Stage::kWidth,
                                          Stage::kIsStreamed, stage_of<Variant, Stage>()});
  return kernel;
}

}  // namespace cudakern::projection
