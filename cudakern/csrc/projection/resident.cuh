// outputs[i] = layers[i](norm(x)), with the layers' weights resident in shared memory.
//
// A warpgroup normalises a tile of x in registers. Each step is 64 channels of one output, which go
// from registers directly to global memory.
//
//   | matrices ->   <- constants, table | loaded |
#pragma once

#include "core/overlap.cuh"
#include "pairwise/held_rows.cuh"
#include "pairwise/stage.cuh"
#include "pairwise/streamed_rows.cuh"
#include "projection/resident.hpp"

namespace cudakern::projection {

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

    for (; scheduler.has(scheduler.tile); scheduler.tile = scheduler.next()) {
      PairCoord coord = scheduler.coord(scheduler.tile);
      auto rows = Rows::of(PairPointers(p.x, p.partition.grid, coord), p.eps, weights,
                           [&](auto) { Gpu::wait_for_weights(shared.loaded); });
      scheduler.prefetch(p.x, scheduler.next());
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < weights.range.count; ++i) {
        store(p, coord, weights.range.first + i, rows.project(weights, i));
      }
    }
  }

 private:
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
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) {
      int first = step * kStepColumns + i / 4 * 8, second = i / 2 % 2,
          channel = first + 2 * quad_lane() + i % 2;
      if (i % 4 == 0 && first >= output.width) return;
      char* at = pointers.starts[second] + channel * output.channel;
      __builtin_assume(__isGlobal(at));
      if (channel < output.width && coord.is_inside(grid, pair_in_warp(second))) {
        *reinterpret_cast<Stored*>(at) = Stored(values[i]);
      }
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
