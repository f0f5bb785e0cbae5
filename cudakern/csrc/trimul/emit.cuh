// The last stage: out = [x +] gate * p_out(norm(t)), or p_out(gate * norm(t)) with a hidden gate.
//
// TMA brings each warpgroup a tile of t's planes, which ldmatrix transposes into registers; the
// next tile is then on its way while this one is worked on. Each step is 64 channels of the output,
// and goes from the registers straight to global memory.
//
//   | a tile of t for each warpgroup | matrices ->   <- constants | t's tables | loaded, full[] |
//
//   loaded    the weights have arrived
//   full[w]   warpgroup w's tile has arrived. Its own barrier tells its leader when it is free.
#pragma once

#include "core/overlap.cuh"
#include "trimul/gates.cuh"
#include "trimul/mask.cuh"

namespace cudakern::trimul {

/// It takes up to kHidden channels of t, held or streamed. With kWidth it recomputes the gate from
/// that many channels of x, and with 0 it reads the stored one.
template <class Math_, int kWidth_, int kHidden_, bool kIsStreamed, int kWarpgroups_,
          int kPanelBytes_>
struct Emit {
  using Math = Math_;
  using Params = EmitParams;
  static constexpr int kWidth = kWidth_, kHidden = kHidden_;
  static constexpr int kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  static constexpr int kTileBytes = kIsStreamed ? 0 : kHidden * kTilePixels * 2;
  static_assert(kIsStreamed ? kWidth == 0 : kHidden <= 256, "a TMA box has at most 256 rows");

  /// By position, as a thread's pairs have them.
  struct Tables {
    alignas(8) float unscale[kHidden], gain[kHidden], shift[kHidden];
  };

  struct Shared {
    alignas(1024) char tiles_then_panel[kWarpgroups * kTileBytes + kPanelBytes];
    Tables tables;
    Barrier loaded, full[kWarpgroups];
  };

  static CUTLASS_DEVICE void run(const Params& p, Shared& shared) {
    Walk<kWarpgroups> walk(p.sharing);
    const Grid& grid = p.sharing.grid;
    char* tile = shared.tiles_then_panel + walk.warpgroup * kTileBytes;
    char *low = shared.tiles_then_panel + kWarpgroups * kTileBytes, *high = low + kPanelBytes;
    Resident<Math> weights(p.panel, walk.share(0, p.panel.steps), low, high);
    Share gate_share = p.hidden_gate ? Share{0, p.gate_steps} : weights.share;
    Resident<Math> gate_weights(p.gate_panel, gate_share, low, high);
    Barrier& full = shared.full[walk.warpgroup];

    auto prefetch = [&](int which) {
      if (!p.sharing.lead || !walk.has(which) || !cute::elect_one_sync()) return;
      if (kWidth > 0 || p.residual.data) prefetch_pixels(p.x, grid, walk.place(which));
      if (kWidth == 0 && walk.warp == 0) StoredGates<Math>::prefetch(p, which, gate_share);
    };
    auto request = [&](int which) {
      if (kIsStreamed || !walk.has(which) || !walk.is_leader()) return;
      Place place = walk.place(which);
      full.arrive_and_expect_tx(kTileBytes);
      cute::SM90_TMA_LOAD_4D::copy(&p.t_map, reinterpret_cast<uint64_t*>(&full),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), tile,
                                   place.pixel, 0, place.item, 0);
    };

    // The contraction admits this kernel only after it has waited for project, so all but t is
    // ready already.
    if (threadIdx.x == 0) {
      shared.loaded.init(kWidth > 0 ? 2 : 1);
      for (Barrier& each : shared.full) each.init(1);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
      weights.load(shared.loaded);
      if (kWidth > 0) gate_weights.load(shared.loaded);
      if (!kIsStreamed) cute::prefetch_tma_descriptor(&p.t_map);
    }
    prefetch(walk.tile);
    fill_tables(p, shared.tables);
    __syncthreads();
    wait_for_previous_kernel();
    admit_next_kernel();
    request(walk.tile);

    for (int phase = 0; walk.has(walk.tile); walk.tile = walk.next(), phase ^= 1) {
      Place place = walk.place(walk.tile);
      auto gates = [&] {
        if constexpr (kWidth > 0) {
          return RecomputedGates<Math, kWidth>(Lines(p.x, grid, place), p.eps, gate_weights);
        } else {
          return StoredGates<Math>(p, walk.tile);
        }
      }();
      auto rows = [&] {
        if constexpr (kIsStreamed) {
          return StreamedRows<Math, Unscale>(Lines(p.t, grid, place), p.eps, {shared.tables});
        } else {
          full.wait(phase);
          return HeldRows<Math, kHidden>(tile, p.t.width, p.eps, Unscale{shared.tables});
        }
      }();
      if (!kIsStreamed) walk.sync();  // every warp has read the tile
      request(walk.next());
      if (p.sharing.lead == 1) prefetch(walk.next());
      shared.loaded.wait(0);

      auto gate_hidden = [&](int slab, Fragment& values) {
        if (!p.hidden_gate) return;
        auto fetched = gates.fetch(slab);
        apply_norm(shared.tables, slab, values);
        gates.apply(fetched, values);
      };
      if constexpr (!kIsStreamed) {
        CUTLASS_PRAGMA_UNROLL
        for (int slab = 0; slab < rows.kSlabs; ++slab) {
          if (p.hidden_gate && slab < p.gate_steps) rows.rework(slab, gate_hidden);
        }
      }
      auto project = [&](int i) {
        if constexpr (kIsStreamed) {
          return rows.project(weights, i, gate_hidden);
        } else {
          return rows.project(weights, i);
        }
      };

      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < weights.share.count; ++i) {
        int step = weights.share.first + i;
        if (p.sharing.lead == 2 && i == weights.share.count - 1) prefetch(walk.next());
        Fragment values;
        if (kIsStreamed || p.hidden_gate) {
          values = project(i);
          if (kIsStreamed && !p.hidden_gate) gates.apply(gates.fetch(step), values);
        } else {
          auto fetched = gates.fetch(step);  // a stored gate arrives while the tensor cores work
          values = project(i);
          gates.apply(fetched, values);
        }
        write(p, place, step, values);
      }
    }
  }

 private:
  static CUTLASS_DEVICE float2 pair_at(const float* table, int position) {
    return *reinterpret_cast<const float2*>(table + position);
  }

  /// Undoes the scales of a, b and the mask.
  struct Unscale {
    const Tables& tables;

    CUTLASS_DEVICE float2 operator()(int position) const {
      return Math::kIsScaled ? pair_at(tables.unscale, position) : float2{1, 1};
    }

    CUTLASS_DEVICE void operator()(int slab, Fragment& values) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        float2 factor = (*this)(slab * kSlabChannels + position_of(i));
        values[2 * i] *= factor.x, values[2 * i + 1] *= factor.y;
      }
    }
  };

  static CUTLASS_DEVICE void fill_tables(const Params& p, Tables& tables) {
    float mask = Math::kIsScaled ? mask_bound(p.mask_peaks) : 1;
    for (int position = threadIdx.x; position < kHidden; position += blockDim.x) {
      int channel = channel_at(position, p.t.run);
      float unscale = 0, gain = 0, shift = 0;
      if (Math::kIsScaled && channel < p.t.width) {
        auto of = [&](int i) {
          return reinterpret_cast<const float*>(p.unscales[i].data)[channel];
        };
        unscale = (of(0) * mask) * (of(1) * mask);
      }
      if (p.hidden_gate && channel < p.t.width) {
        gain = read(p.norm.weight, channel * p.norm.weight.row, 1.f);
        shift = read(p.norm.bias, channel * p.norm.bias.row, 0.f);
      }
      tables.unscale[position] = unscale;
      tables.gain[position] = gain / folded_gain(gain, shift);
      tables.shift[position] = shift / folded_gain(gain, shift);
    }
  }

  /// What is left of norm_out's weight and bias after folded_gain().
  static CUTLASS_DEVICE void apply_norm(const Tables& tables, int slab, Fragment& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      int position = slab * kSlabChannels + position_of(i);
      float2 gain = pair_at(tables.gain, position), shift = pair_at(tables.shift, position);
      values[2 * i] = values[2 * i] * gain.x + shift.x;
      values[2 * i + 1] = values[2 * i + 1] * gain.y + shift.y;
    }
  }

  static CUTLASS_DEVICE void write(const Params& p, const Place& place, int step,
                                   Fragment& values) {
    using Element = typename Math::Element;
    const Grid& grid = p.sharing.grid;
    if (p.residual.data) {
      with_access<Element, kIsStreamed>(p.residual, [&](auto access) {
        Fragment residual = load_fragment(access, Lines(p.residual, grid, place), step);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) values[i] += residual[i];
      });
    }
    bool is_inside[] = {place.is_inside(grid, neighbour(0)), place.is_inside(grid, neighbour(1))};
    with_access<Element, kIsStreamed>(p.out, [&](auto access) {
      store_fragment(access, Lines(p.out, grid, place), step, values, is_inside);
    });
  }
};

}  // namespace cudakern::trimul
