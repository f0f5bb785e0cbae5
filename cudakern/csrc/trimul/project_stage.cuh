// The project stage: a, b = mask * sigmoid(g(z)) * p(z) as planes, where z is norm_in(x).
//
// A warpgroup loads a tile of x directly into registers and normalises it there. Each step is one
// GEMM that gives the values and the gates of 32 channels. The steps after those of a and b compute
// the output stage's gate, unless that stage recomputes it. A conditional jump costs a warp about
// as much as a wgmma, so a step has none.
//
//   | for each warpgroup, its buffers | matrices ->   <- constants, table | loaded[step] |
#pragma once

#include "core/overlap.cuh"
#include "pairwise/held_rows.cuh"
#include "pairwise/streamed_rows.cuh"
#include "trimul/gates.cuh"
#include "trimul/peaks.cuh"
#include "trimul/planes.cuh"

namespace cudakern::trimul {

/// kWidth is the most channels of x that it holds, or 0 to stream them.
template <class Math_, int kWidth_, bool kStoresGates, int kWarpgroups_, int kPanelBytes_>
struct ProjectStage {
  using Math = Math_;
  using Gpu = typename Math::Gpu;
  using Barrier = typename Gpu::Barrier;
  using PlaneWriter = trimul::PlaneWriter<Gpu>;
  using Params = ProjectParams;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  static constexpr int kMaxSteps = 32;
  static_assert(kPanelBytes <= kMaxSteps * kSlabBytes, "each step has a barrier");

  struct SharedStorage {
    alignas(1024) char buffers[kWarpgroups][PlaneWriter::kBytes];
    char panel[kPanelBytes];
    Barrier loaded[kMaxSteps];
  };

  static CUTLASS_DEVICE void run(const Params& p, SharedStorage& shared) {
    if (threadIdx.x < kMaxSteps) {
      Gpu::initialise(shared.loaded[threadIdx.x], 1);
      Gpu::fence_barrier_init();
    }
    sync_and_prefetch_params(p);
    WarpgroupScheduler scheduler(p.partition, kWarpgroups);
    const Grid& grid = p.partition.grid;
    if constexpr (Math::kIsScaled) {
      if (p.is_rerun && !has_row_to_rescale(p, scheduler)) return;
    }
    char *low = shared.panel, *high = low + kPanelBytes;
    ResidentWeights<Math> weights(p.panel, scheduler.range(p.panel.steps), low, high);

    Gpu::load_steps(weights, shared.loaded, scheduler, kWarpgroups - 1, p.launches_next_early);

    int loaded = 0;
    auto wait_for_steps = [&](int steps) {
      CUTLASS_PRAGMA_NO_UNROLL
      while (__builtin_expect(loaded < steps, false))
        Gpu::wait_for_weights(shared.loaded[loaded++]);
    };
    // Steps are counted from this block's first.
    int skipped = p.first_step + weights.range.first, gates_from = 2 * p.planes.steps - skipped;
    for (int rotation = 0; scheduler.has(scheduler.tile); scheduler.tile = scheduler.next()) {
      PairCoord coord = scheduler.coord(scheduler.tile);
      // The mask and the first weights load along with x, unless x needs all the registers.
      PendingLoad pending(p.mask, mask_offset(p, coord));
      PerPair divisors;
      auto prepare = [&](bool is_due) {
        if (!is_due) return;
        if (loaded == 0) wait_for_previous_kernel(), wait_for_steps(1);
        divisors = mask_divisors(p, coord, pending);
      };
      prepare(is_wide(kWidth));
      auto rows = Rows::of(PairPointers(p.x, grid, coord), p.eps, weights,
                           [&](auto) { prepare(!is_wide(kWidth)); });
      PlaneWriter planes(p.planes, scheduler, coord, shared.buffers[scheduler.warpgroup]);

      // The next tile is prefetched half way through this one. Any sooner, and L2 may evict it.
      StepRange range = scheduler.range(p.panel.steps, rotation);
      int step = range.first - weights.range.first, end = step + range.count;
      rotation = rotation + 1 < p.partition.rotations ? rotation + 1 : 0;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int stop = step + (range.count - 1) / 2;; stop = end) {
        wait_for_steps(stop);
        CUTLASS_PRAGMA_NO_UNROLL
        for (; step < (kStoresGates ? min(stop, gates_from) : stop); ++step) {
          Fragment accumulator = rows.project(weights, step, [&] { planes.flush(); });
          write_operand(p, scheduler, accumulator, divisors, planes, skipped + step);
        }
        CUTLASS_PRAGMA_NO_UNROLL
        for (; kStoresGates && step < stop; ++step) {
          Gates<Math>(p.gates, scheduler.tile)
              .store(step - gates_from, rows.project(weights, step));
        }
        if (stop == end) break;
        if (scheduler.has(scheduler.next())) prefetch(p, scheduler.coord(scheduler.next()));
      }
      planes.flush();
    }
    if (loaded > 0) wait_for_steps(weights.range.count);  // shared memory must outlive the copies
  }

 private:
  using Rows = std::conditional_t<kWidth == 0, StreamedRows<Math>, HeldRows<Math, kWidth>>;
  using Products = cute::array<float, kVec2s>;

  static CUTLASS_DEVICE void write_operand(const Params& p, const WarpgroupScheduler& scheduler,
                                           const Fragment& accumulator, PerPair divisors,
                                           PlaneWriter& planes, int step_of_planes) {
    Products products;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      products[i] =
          accumulator[i] * sigmoid<Math::kTerms>(accumulator[kVec2s + i], divisors[i / 2 % 2]);
    }
    if constexpr (Math::kIsScaled) {
      int tile = scheduler.tile;
      if (kWidth == 0)
        asm volatile("" : "+r"(tile));  // recompute its coordinates, to save registers
      if (p.planes.is_wide) {
        asm volatile("" : "+r"(tile));
        return write_wide_planes(p.planes, scheduler.coord(tile), products, step_of_planes);
      }
      RowPeaks peaks = peaks_of(p, scheduler.coord(tile));
      int first = step_of_planes * kStepChannels;
      __builtin_expect(p.is_rerun, false) ? fit_to_peaks(peaks, first, products)
                                          : record_peaks(peaks, first, products);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int term = 0; term < Math::kTerms; ++term) {
      if (term > 0) planes.flush();
      planes.template write<typename Math::Element>(products, step_of_planes, term);
    }
  }

  /// A warp's pairs lie in one row. Those past the last row are zeros.
  static CUTLASS_DEVICE RowPeaks peaks_of(const Params& p, const PairCoord& coord) {
    return {p.peaks, coord.item, min(coord.row, p.partition.grid.rows - 1)};
  }

  static CUTLASS_DEVICE void record_peaks(RowPeaks peaks, int first, const Products& products) {
    float sizes[8];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      sizes[i] =
          fmaxf(fabsf(products[fragment_index(0, 0, i)]), fabsf(products[fragment_index(1, 0, i)]));
    }
    float peak = reduce_over_quads(sizes, [](float one, float other) { return fmaxf(one, other); });
    peaks.record(first + reduced_position(), peak);
  }

  static CUTLASS_DEVICE void fit_to_peaks(RowPeaks peaks, int first, Products& products) {
    float own = peaks.scale(first + thread_index() % kStepChannels).factor;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) {
      float factor = __shfl_sync(~0u, own, position_of(i) + i % 2);
      for (int second : {0, 1}) products[fragment_index(second, 0, i)] *= factor;
    }
  }

  /// Looks through all of the block's tiles. If it finds one, it sets the flag for unscale_rows().
  static CUTLASS_DEVICE bool has_row_to_rescale(const Params& p,
                                                const WarpgroupScheduler& scheduler) {
    wait_for_previous_kernel();
    bool needs_rescale = false;
    // Eight lanes take a tile, and each of them four channels of a step.
    int lane = threadIdx.x % 32, first = p.first_step * kStepChannels + lane % 8 * 4;
    for (int tile = scheduler.tile + lane / 8 * scheduler.stride; scheduler.has(tile);
         tile += 4 * scheduler.stride) {
      RowPeaks peaks = peaks_of(p, scheduler.coord(tile));
#pragma unroll 8
      for (int i = 0; i < p.panel.steps; ++i) {
        needs_rescale |= peaks.any_of_four_needs_rescale(first + i * kStepChannels);
      }
    }
    needs_rescale = __syncthreads_or(needs_rescale);
    if (needs_rescale && threadIdx.x == 0)
      atomicOr(reinterpret_cast<int*>(p.peaks.is_rescaled.data), 1);
    return needs_rescale;
  }

  static CUTLASS_DEVICE PerPair mask_divisors(const Params& p, const PairCoord& coord,
                                              const PendingLoad& pending) {
    float mask = p.mask.data ? pending.value(p.mask) : 1;
    if (!coord.is_inside(p.partition.grid, thread_index() % kWarpPairs)) mask = 0;
    float divisor = as_divisor(mask);
    return {__shfl_sync(~0u, divisor, pair_in_warp(0)), __shfl_sync(~0u, divisor, pair_in_warp(1))};
  }

  /// Each lane reads the mask of one of its warp's pairs.
  static CUTLASS_DEVICE int64_t mask_offset(const Params& p, const PairCoord& coord) {
    return coord.offset<uint32_t>(p.partition.grid, p.mask, thread_index() % kWarpPairs);
  }

  static CUTLASS_DEVICE void prefetch(const Params& p, const PairCoord& coord) {
    prefetch_pairs(p.x, p.partition.grid, coord);
    if (p.mask.data) prefetch_line(p.mask.data + mask_offset(p, coord));
  }
};

}  // namespace cudakern::trimul
