// The last stage: out = [x +] gate * p_out(norm(t)), or p_out(gate * norm(t)) with a hidden gate.
//
// Each warpgroup fetches a tile of t's planes, which ldmatrix transposes into registers; the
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
#include "trimul/held_rows.cuh"
#include "trimul/mask.cuh"
#include "trimul/streamed_rows.cuh"

namespace cudakern::trimul {

/// It takes up to kHidden channels of t, held or streamed. With kWidth it recomputes the gate from
/// that many channels of x, and with 0 it reads the stored one.
template <class Math_, int kWidth_, int kHidden_, bool kIsStreamed, int kWarpgroups_,
          int kPanelBytes_>
struct Emit {
  using Math = Math_;
  using Gpu = typename Math::Gpu;
  using Barrier = typename Gpu::Barrier;
  using Params = EmitParams;
  static constexpr int kWidth = kWidth_, kHidden = kHidden_;
  static constexpr int kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  static constexpr int kTileBytes = kIsStreamed ? 0 : kHidden * kTilePixels * 2;
  static_assert(kIsStreamed ? kWidth == 0 : kHidden <= 256, "a TMA box has at most 256 rows");

  template <int kChannels>
  using Held = HeldRows<Math, kChannels, spare_registers(kWarpgroups)>;

  /// By position, as a thread's pairs have them.
  struct Tables {
    alignas(16) float unscale[kHidden];
    float2 norm[kHidden];  // gain and shift
  };

  struct Shared {
    alignas(1024) char tiles_then_panel[kWarpgroups * kTileBytes + kPanelBytes];
    Tables tables;
    Barrier loaded, full[kWarpgroups];
  };

  static CUTLASS_DEVICE void run(const Params& p, Shared& shared) {
    if (threadIdx.x == 0) {
      Gpu::initialise(shared.loaded, kWidth > 0 ? 2 : 1);
      for (Barrier& each : shared.full) Gpu::initialise(each, 1);
      Gpu::publish_barriers();
    }
    sync_and_fetch(p);
    Walk walk(p.sharing, kWarpgroups);
    const Grid& grid = p.sharing.grid;
    char* tile = shared.tiles_then_panel + walk.warpgroup * kTileBytes;
    char *low = shared.tiles_then_panel + kWarpgroups * kTileBytes, *high = low + kPanelBytes;
    Resident<Math> weights(p.panel, walk.share(p.panel.steps), low, high);
    Resident<Math> gate_weights(p.gate_panel, {0, p.gate_steps}, low, high);
    Barrier& full = shared.full[walk.warpgroup];

    auto prefetch = [&](int which) {
      bool reads_x = kWidth > 0 || p.residual.data;
      if (reads_x && walk.has(which)) prefetch_pixels(p.x, grid, walk.place(which));
    };
    auto request = [&](int which) {
      if (!kIsStreamed && walk.has(which))
        Gpu::template request_tile<kHidden>(p, walk, which, tile, full);
    };

    if (kWidth > 0) Gpu::load_all(gate_weights, shared.loaded);
    Gpu::load_all(weights, shared.loaded);
    if (!kIsStreamed) Gpu::prepare_tiles(p);
    prefetch(walk.tile);
    if (Math::kIsScaled || __builtin_expect(p.hidden_gate, false)) {
      fill_tables(p, shared.tables);
      __syncthreads();
    }
    wait_for_previous_kernel();
    admit_next_kernel();
    request(walk.tile);

    // L2 may drop a tile of fp32 again if it is asked for a whole tile ahead.
    bool asks_early = kWidth > 0 && p.x.element_bytes == 2;
    for (int phase = 0; walk.has(walk.tile); walk.tile = walk.next(), phase ^= 1) {
      Place place = walk.place(walk.tile);
      auto gates = [&] {
        if constexpr (kWidth > 0) {
          Held<kWidth> rows(Lines(p.x, grid, place), p.eps);
          if (asks_early) prefetch(walk.next());
          Gpu::await_weights(shared.loaded);
          return RecomputedGates<Math, cute::max(kWidth, kHidden) / kStepColumns>(rows,
                                                                                  gate_weights);
        } else {
          Gpu::await_weights(shared.loaded);
          return StoredGates<Math>(p, walk.tile);
        }
      }();

      if constexpr (kIsStreamed) {
        StreamedRows<Math, Unscale> rows(Lines(p.t, grid, place), p.eps, {shared.tables});
        CUTLASS_PRAGMA_NO_UNROLL
        for (int i = 0; i < weights.share.count; ++i) {
          Fragment values = rows.project(weights, i, [&](int slab, Fragment& normal) {
            if (!p.hidden_gate) return;
            Gates<Math> open = gates[slab];
            for_each_pair(normal, [&](int pair, float2 value) {
              return gate_hidden(shared.tables, slab * kPairs + pair, value, open[pair]);
            });
          });
          if (Math::kIsScaled) weights.scale(i, values);
          if (!p.hidden_gate) gate_output(gates[weights.share.first + i], values);
          write(p, place, Lines(p.out, grid, place), weights.share.first + i, values);
        }
      } else {
        Held<kHidden> rows =
            hold(p, shared.tables, gates, tile, [&] { Gpu::await_tile(walk, full, phase); });
        walk.sync();  // every warp has read the tile
        request(walk.next());
        if (!Gpu::kIsPortable && p.discards_t) discard(p.t, place);
        if (!asks_early) prefetch(walk.next());
        Lines out(p.out, grid, place);
        auto emit = [&](int i, int step) {
          Gates<Math> open;  // a stored gate arrives while the tensor cores work
          if (kWidth > 0 || !p.hidden_gate) open = gates[step];
          Fragment values = rows.project(weights, i);
          if (Math::kIsScaled) weights.scale(i, values);
          if (!p.hidden_gate) gate_output(open, values);
          write(p, place, out, step, values);
        };
        if constexpr (kWidth > 0) {
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kWidth / kStepColumns; ++i) {
            if (i < weights.share.count) emit(i, i);
          }
        } else {
          CUTLASS_PRAGMA_NO_UNROLL
          for (int i = 0; i < weights.share.count; ++i) emit(i, weights.share.first + i);
        }
      }
    }
  }

 private:
  /// Undoes the scales of a, b and the mask.
  struct Unscale {
    const Tables& tables;

    CUTLASS_DEVICE float2 operator()(int position) const {
      if (!Math::kIsScaled) return {1, 1};
      return *reinterpret_cast<const float2*>(tables.unscale + position);
    }

    CUTLASS_DEVICE void operator()(int slab, Fragment& values) const {
      for_each_pair(values, [&](int pair, float2 value) {
        float2 factor = (*this)(position_of(slab * kPairs + pair));
        return float2{value.x * factor.x, value.y * factor.y};
      });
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
      float folded = folded_gain(gain, shift);
      tables.norm[position] = {__fdividef(gain, folded), __fdividef(shift, folded)};
    }
  }

  /// Waits for a tile of t and normalises it, with the gate if that is a hidden one.
  template <class TileGates, class Await>
  static CUTLASS_DEVICE Held<kHidden> hold(const Params& p, const Tables& tables,
                                           const TileGates& gates, const char* tile,
                                           Await await_tile) {
    if (__builtin_expect(!p.hidden_gate, true)) {
      await_tile();
      return {tile, p.t.width, p.eps, Unscale{tables}};
    }
    Gates<Math> open[kHidden / kStepColumns];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kHidden / kStepColumns; ++i) {
      open[i] = gates[kWidth > 0 ? i : min(i, p.gate_steps - 1)];
    }
    await_tile();
    return {tile, p.t.width, p.eps, Unscale{tables}, [&](int pair, float2 value) {
              return gate_hidden(tables, pair, value, open[pair / kPairs][pair % kPairs]);
            }};
  }

  /// Spares L2 from writing back a tile that has been read for the last time.
  static CUTLASS_DEVICE void discard(const Pixels& t, const Place& place) {
    char* first = t.data + place.item * t.item + (place.pixel & -kTilePixels) * t.column;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = threadIdx.x % kWarpgroupThreads; i < t.width; i += kWarpgroupThreads) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + i * t.channel) : "memory");
    }
  }

  /// Also applies what is left of norm_out's weight and bias after folded_gain().
  static CUTLASS_DEVICE float2 gate_hidden(const Tables& tables, int pair, float2 value,
                                           float2 gate) {
    float4 norm = *reinterpret_cast<const float4*>(tables.norm + position_of(pair));
    return {(value.x * norm.x + norm.y) * gate.x, (value.y * norm.z + norm.w) * gate.y};
  }

  static CUTLASS_DEVICE void gate_output(const Gates<Math>& gates, Fragment& values) {
    for_each_pair(values, [&](int pair, float2 value) {
      return float2{value.x * gates[pair].x, value.y * gates[pair].y};
    });
  }

  static CUTLASS_DEVICE void write(const Params& p, const Place& place, const Lines& out, int step,
                                   Fragment& values) {
    using Element = typename Math::Element;
    const Grid& grid = p.sharing.grid;
    if (__builtin_expect(p.residual.data != nullptr, false)) {
      with_access<Element, kIsStreamed>(p.residual, [&](auto access) {
        Fragment residual = load_fragment(access, Lines(p.residual, grid, place), step);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) values[i] += residual[i];
      });
    }
    bool is_inside[] = {place.is_inside(grid, neighbour(0)), place.is_inside(grid, neighbour(1))};
    with_access<Element, kIsStreamed>(
        p.out, [&](auto access) { store_fragment(access, out, step, values, is_inside); });
  }
};

}  // namespace cudakern::trimul
