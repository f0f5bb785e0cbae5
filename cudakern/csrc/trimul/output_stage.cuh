// The output stage: out = [x +] gate * p_out(norm(t)), or p_out(gate * norm(t)) with a hidden gate.
//
// In bf16, each warpgroup copies a tile of t's planes into shared memory, and ldmatrix transposes
// it into registers. The next tile loads while this one is computed. In fp16, t is fp32 and is read
// directly from L2. Each step is 64 channels of the output, which go from registers directly to
// global memory.
//
//   | for each warpgroup, a tile of t | matrices ->   <- constants, tables | loaded, full[] |
//
//   loaded    the weights have arrived
//   full[w]   warpgroup w's tile has arrived. The warpgroup's named barrier then tells its leader
//             when the buffer is free.
#pragma once

#include "core/overlap.cuh"
#include "pairwise/held_rows.cuh"
#include "pairwise/streamed_rows.cuh"
#include "trimul/gates.cuh"

namespace cudakern::trimul {

/// Takes up to kHidden channels of t, which it holds in registers or streams. If kWidth > 0 it
/// recomputes the gate from that many channels of x, and otherwise it reads the stored gate.
template <class Math_, int kWidth_, int kHidden_, bool kIsStreamed_, int kWarpgroups_,
          int kPanelBytes_>
struct OutputStage {
  using Math = Math_;
  using Gpu = typename Math::Gpu;
  using Barrier = typename Gpu::Barrier;
  using Params = OutputParams;
  static constexpr int kWidth = kWidth_, kHidden = kHidden_;
  static constexpr int kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  static constexpr bool kIsStreamed = kIsStreamed_, kBuffersT = !kIsStreamed && !Math::kIsScaled;
  static constexpr int kBufferBytes = kBuffersT ? kHidden * kTilePairs * 2 : 0;
  static_assert(kIsStreamed ? kWidth == 0 : kHidden <= 256, "a TMA box has at most 256 rows");

  struct SharedStorage {
    alignas(1024) char buffers_then_panel[kWarpgroups * kBufferBytes + kPanelBytes];
    Barrier loaded, full[kWarpgroups];
  };

  static CUTLASS_DEVICE void run(const Params& p, SharedStorage& shared) {
    if (threadIdx.x == 0) {
      Gpu::initialise(shared.loaded, kWidth > 0 ? 2 : 1);
      for (Barrier& each : shared.full) Gpu::initialise(each, 1);
      Gpu::fence_barrier_init();
    }
    sync_and_prefetch_params(p);
    WarpgroupScheduler scheduler(p.partition, kWarpgroups);
    char *low = shared.buffers_then_panel + kWarpgroups * kBufferBytes, *high = low + kPanelBytes;
    ResidentWeights<Math> weights(p.panel, scheduler.range(p.panel.steps), low, high);
    ResidentWeights<Math> gate_weights(p.gate_panel, {0, p.gates.steps}, low, high);
    OutputStage stage{p, shared, scheduler, weights, gate_weights};

    if (kWidth > 0) Gpu::load_all(gate_weights, shared.loaded);
    Gpu::load_all(weights, shared.loaded);
    if (kBuffersT) Gpu::prepare_tiles(p.t_map);
    stage.prefetch_x(scheduler.tile);
    wait_for_previous_kernel();
    admit_next_kernel();

    stage.request_t(scheduler.tile);
    for (int phase = 0; scheduler.has(scheduler.tile);
         scheduler.tile = scheduler.next(), phase ^= 1) {
      if constexpr (kWidth > 0) {
        stage.with_recomputed_gate(scheduler.coord(scheduler.tile), phase);
      } else {
        stage.with_stored_gate(scheduler.coord(scheduler.tile), phase);
      }
    }
  }

  const Params& p;
  SharedStorage& shared;
  const WarpgroupScheduler& scheduler;
  const ResidentWeights<Math>&weights, &gate_weights;

 private:
  /// Both norms' results stay in registers. The loads of x are in flight while t is normalised,
  /// unless that would take too many registers, or t needs its gates first.
  CUTLASS_DEVICE void with_recomputed_gate(const PairCoord& coord, int phase) const {
    HeldRows<Math, kHidden> rows;
    bool has_t = false;
    auto overlapped = [&](auto access) {
      Gpu::wait_for_weights(shared.loaded);
      has_t = access.kRun == 8 && !p.hidden_gate;
      if (__builtin_expect(has_t, true)) rows = rows_of_t(coord, phase, NoOp{});
    };
    PairPointers x(p.x, p.partition.grid, coord);
    auto z = HeldRows<Math, kWidth>::of(x, p.eps, gate_weights, overlapped);
    auto apply_sigmoid = [](Fragment& gates) {
      CUTLASS_PRAGMA_UNROLL
      for (float& gate : gates) gate = sigmoid(gate);
    };
    auto multiply = [](Fragment& values, const Fragment& gates) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kVec2s; ++i) values[i] *= gates[i];
    };

    if (__builtin_expect(!has_t, false)) {
      rows = rows_of_t(coord, phase, [&](int slab, Fragment& values) {
        if (!p.hidden_gate || slab >= p.gates.steps) return;
        Fragment gates = z.project(gate_weights, slab);
        apply_sigmoid(gates), multiply(values, gates);
      });
    }
    if (__builtin_expect(p.hidden_gate, false)) {
      return write_steps(coord, [&](int step) { return rows.project(weights, step); });
    }
    write_steps(coord, [&](int step) {
      Fragment gates = z.project(gate_weights, step);
      Fragment values = rows.project(weights, step, [&] { apply_sigmoid(gates); });
      multiply(values, gates);
      return values;
    });
  }

  CUTLASS_DEVICE void with_stored_gate(const PairCoord& coord, int phase) const {
    Gates<Math> gates(p.gates, scheduler.tile);
    Gpu::wait_for_weights(shared.loaded);
    auto rows = rows_of_t(coord, phase, [&](int slab, Fragment& values) {
      if (__builtin_expect(p.hidden_gate, false) && slab < p.gates.steps) {
        gates.apply(gates.fetch(slab), values);
      }
    });
    write_steps(coord, [&](int i) {
      int step = weights.range.first + i;
      typename Gates<Math>::Step early;  // it arrives while the tensor cores work
      if (!kIsStreamed && !p.hidden_gate) early = gates.fetch(step);
      Fragment values = rows.project(weights, i);
      if (!p.hidden_gate) gates.apply(kIsStreamed ? gates.fetch(step) : early, values);
      return values;
    });
  }

  CUTLASS_DEVICE char* buffer() const {
    return shared.buffers_then_panel + scheduler.warpgroup * kBufferBytes;
  }

  CUTLASS_DEVICE bool reads_x() const { return kWidth > 0 || p.residual.data; }

  CUTLASS_DEVICE void prefetch_x(int tile) const {
    if (reads_x()) scheduler.prefetch(p.x, tile);
  }

  CUTLASS_DEVICE void request_t(int tile) const {
    if (!scheduler.has(tile)) return;
    if constexpr (kBuffersT) {
      Gpu::template request_tile<kHidden>(p.t_map, p.t, scheduler, tile, buffer(),
                                          shared.full[scheduler.warpgroup]);
    } else if (!kIsStreamed && !(reads_x() && p.x.dtype == DType::f32)) {
      // L2 would not keep two tiles of fp32 for each warpgroup until they are read.
      prefetch_planes(p.t, scheduler.coord(tile));
    }
  }

  /// `after(slab, values)` may modify norm_out's result.
  template <class After>
  CUTLASS_DEVICE auto rows_of_t(const PairCoord& coord, int phase, After after) const {
    NormTable norm(kIsStreamed ? weights.table_in_memory() : weights.table());
    int slabs = kIsStreamed ? (p.t.width - 1) / kSlabChannels + 1 : kHidden / kSlabChannels;
    auto unscale = [of_a_and_b = norm.after(slabs)](int slab, Fragment& values) {
      if (Math::kIsScaled) of_a_and_b.multiply(slab, values);
    };
    if constexpr (kIsStreamed) {
      PairPointers pointers(p.t, p.partition.grid, coord);
      return StreamedRows<Math, decltype(unscale), After>(pointers, p.eps, norm, unscale, after);
    } else {
      constexpr int kSlabs = kHidden / kSlabChannels;
      if (kBuffersT) Gpu::wait_for_tile(scheduler, shared.full[scheduler.warpgroup], phase);
      auto t = kBuffersT ? load_transposed<kSlabs>(buffer())
                         : load_planes<kSlabs>(p.t, p.partition.grid, coord);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSlabs; ++i) unscale(i, t[i]);
      bool may_be_small = normalise(t, p.t, p.eps).has_tiny_variance || p.hidden_gate;
      if constexpr (kBuffersT) {
        scheduler.sync();  // every warp has read the tile
        request_t(scheduler.next());
        if (!Gpu::kIsPortable && p.discards_t) discard(p.t, coord);
      }
      return HeldRows<Math, kHidden>(t, may_be_small, norm, after);
    }
  }

  /// Keeps L2 from writing back a tile that has been read for the last time.
  static CUTLASS_DEVICE void discard(const PairTensor& t, const PairCoord& coord) {
    char* first = t.data + coord.item * t.item + (coord.pair & -kTilePairs) * t.column;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x % kWarpgroupThreads; i < t.width; i += kWarpgroupThreads) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + i * t.channel) : "memory");
    }
  }

  /// `values_of(i)` gives the update's channels in step i of this block's range.
  template <class Values>
  CUTLASS_DEVICE void write_steps(const PairCoord& coord, Values values_of) const {
    using Element = typename Math::Element;
    const Grid& grid = p.partition.grid;
    // The next tile is prefetched half way through this one. Any sooner, and L2 may evict it.
    if (!kIsStreamed) prefetch_x(scheduler.next());
    if (!kBuffersT) request_t(scheduler.next());
    bool is_inside[] = {coord.is_inside(grid, pair_in_warp(0)),
                        coord.is_inside(grid, pair_in_warp(1))};
    PairPointers held(p.out, grid, coord);
    int steps = kWidth == kStepColumns ? 1 : weights.range.count;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < steps; ++i) {
      int step = weights.range.first + i;
      Slabs<1> update{values_of(i)};
      apply_dropout<Element>(p.dropout, grid, coord, step, update);
      Fragment& values = update[0];
      add_residual<Element, kIsStreamed>(p.residual, grid, coord, step, values);
      PairPointers out =
          kIsStreamed ? PairPointers(p.out, grid, coord) : held;  // streaming has no registers left
      with_access<Element, kIsStreamed>(
          p.out, [&](auto access) { store_fragment(access, out, step, values, is_inside); });
    }
  }
};

}  // namespace cudakern::trimul
