// The first stage: a, b = mask * sigmoid(g(z)) * p(z) as planes, where z is the normalised x.
//
// A warpgroup loads a tile of x straight into registers and normalises it there. Each step is one
// wgmma over the values and the gates of 32 channels. Their products are transposed into a buffer
// by stmatrix, and TMA stores it as a 128-byte line in each of 32 planes. Steps past a and b are
// the last gate's, if emit does not recompute it.
//
//   | for each warpgroup, buffer 0, buffer 1 | matrices ->        <- constants | loaded |
#pragma once

#include "core/overlap.cuh"
#include "cute/arch/copy_sm90.hpp"
#include "trimul/gates.cuh"
#include "trimul/mask.cuh"

namespace cudakern::trimul {

/// kWidth is the most channels of x that it holds, or 0 to stream them.
template <class Math_, int kWidth_, int kWarpgroups_, int kPanelBytes_>
struct Project {
  using Math = Math_;
  using Params = ProjectParams;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;

  struct Shared {
    alignas(1024) char buffers[kWarpgroups][2][kStepChannels * kTilePixels * 2];
    char panel[kPanelBytes];
    Barrier loaded;
  };

  static CUTLASS_DEVICE void run(const Params& p, Shared& shared) {
    Walk<kWarpgroups> walk(p.sharing);
    const Grid& grid = p.sharing.grid;
    char *low = shared.panel, *high = low + kPanelBytes;
    Resident<Math> weights(p.panel, walk.share(p.first_step, p.steps), low, high);
    auto prefetch = [&](int tile) {
      if (walk.has(tile) && cute::elect_one_sync()) prefetch_pixels(p.x, grid, walk.place(tile));
    };

    if (threadIdx.x == 0) {
      shared.loaded.init(1);
      cutlass::arch::fence_barrier_init();
      for (const CUtensorMap& map : p.planes) cute::prefetch_tma_descriptor(&map);
    }
    if (walk.part == 0) prefetch(walk.tile);  // L2 is coherent, so this need not wait
    __syncthreads();
    wait_for_previous_kernel();
    admit_next_kernel();
    if (threadIdx.x == 0) weights.load(shared.loaded);

    int prefetch_step = p.sharing.lead ? max(weights.share.count - p.sharing.lead, 0) : -1;
    float mask_scale = Math::kIsScaled ? __fdividef(1, mask_bound(p.mask_peaks)) : 1;
    int buffer = 0;
    for (; walk.has(walk.tile); walk.tile = walk.next()) {
      Place place = walk.place(walk.tile);
      Mask mask(p.mask, grid, place);
      Rows<Math, kWidth> rows(Lines(p.x, grid, place), p.eps);
      float2 masks = mask.values(p.mask, grid, place, mask_scale);
      shared.loaded.wait(0);

      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < weights.share.count; ++i) {
        if (i == prefetch_step) prefetch(walk.next());
        Fragment sums = rows.project(weights, i);
        int step = weights.share.first + i;
        if (step >= 2 * p.operand_steps) {
          StoredGates<Math>(p, walk.tile).store(step - 2 * p.operand_steps, sigmoid<Math>(sums));
          continue;
        }
        cute::array<float, kPairs> products;
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kPairs; ++j) {
          products[j] = sums[j] * (j / 2 % 2 ? masks.y : masks.x) * Math::sigmoid(sums[kPairs + j]);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int term = 0; term < Math::kTerms; ++term, buffer ^= 1) {
          char* staged = shared.buffers[walk.warpgroup][buffer];
          stage(walk, products, staged);
          if (!walk.is_leader()) continue;
          int is_block = step >= p.operand_steps;
          cute::SM90_TMA_STORE_4D::copy(&p.planes[is_block], staged, place.pixel,
                                        (step - is_block * p.operand_steps) * kStepChannels,
                                        place.item, term);
          cute::tma_store_arrive();
        }
      }
    }
    if (walk.is_leader()) cute::tma_store_wait<0>();  // shared memory must outlive the stores
  }

 private:
  /// Fetched before x and decoded after it, so that both loads are in flight together.
  class Mask {
   public:
    CUTLASS_DEVICE Mask(const Pixels& mask, const Grid& grid, const Place& place) {
      if (!mask.data) return;
      Lines lines(mask, grid, place);
      bits_[0] = fetch_bits(mask, lines.starts[0]), bits_[1] = fetch_bits(mask, lines.starts[1]);
    }

    CUTLASS_DEVICE float2 values(const Pixels& mask, const Grid& grid, const Place& place,
                                 float scale) const {
      auto value = [&](int second) {
        float given = mask.data ? decode(mask, bits_[second]) * scale : 1;
        return place.is_inside(grid, neighbour(second)) ? given : 0;
      };
      return {value(0), value(1)};
    }

   private:
    uint64_t bits_[2] = {};
  };

  /// Puts the next term of `products` into `buffer`, ready for TMA.
  static CUTLASS_DEVICE void stage(const Walk<kWarpgroups>& walk,
                                   cute::array<float, kPairs>& products, char* buffer) {
    cute::array<uint32_t, kPairs / 2> pairs;
    take_term<typename Math::Element>(products, pairs);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs / 2; i += 4) {
      auto* line = reinterpret_cast<cute::uint128_t*>(buffer + transposing_offset() + i * 512);
      cute::SM90_U16x8_STSM_T::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], *line);
    }
    cute::tma_store_fence();  // TMA reads through the async proxy
    // One barrier says both that this buffer is full and that the other one is free.
    if (walk.is_leader()) cute::tma_store_wait<0>();
    walk.sync();
  }
};

}  // namespace cudakern::trimul
