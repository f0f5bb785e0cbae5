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
template <class Math_, int kWidth_, bool kStoresGates, int kWarpgroups_, int kPanelBytes_>
struct Project {
  using Math = Math_;
  using Params = ProjectParams;
  using Factor = typename Math::Factor;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  /// Whether the registers hold a step's results beside the next one's sums.
  static constexpr bool kOverlaps = kWidth > 0 &&
                                    kWidth / 4 + 96 <= 512 / cute::max(kWarpgroups, 2);

  struct Shared {
    alignas(1024) char buffers[kWarpgroups][2][kStepChannels * kTilePixels * 2];
    char panel[kPanelBytes];
    Barrier loaded[32];
  };
  static_assert(kPanelBytes <= 32 * kSlabBytes, "each step has a barrier");

  static CUTLASS_DEVICE void run(const Params& p, Shared& shared) {
    Walk<kWarpgroups> walk(p.sharing);
    const Grid& grid = p.sharing.grid;
    char *low = shared.panel, *high = low + kPanelBytes;
    Resident<Math> weights(p.panel, walk.share(p.first_step, p.steps), low, high);
    int steps = weights.share.count;
    auto prefetch = [&](int tile, int mode) {
      if (!walk.has(tile)) return;
      Place place = walk.place(tile);
      prefetch_pixels(p.x, grid, place, mode);
      if (p.mask.data) prefetch_line(p.mask.data + mask_offset(p, place));
    };

    if (threadIdx.x < 32) {
      shared.loaded[threadIdx.x].init(1);
      cutlass::arch::fence_barrier_init();
      if (threadIdx.x < 2) cute::prefetch_tma_descriptor(&p.planes[threadIdx.x]);
    }
    if (walk.part == 0)
      prefetch(walk.tile, p.sharing.lead % 4 ? p.sharing.lead % 4
                                             : 1);  // L2 is coherent, so this need not wait
    __syncthreads();
    wait_for_previous_kernel();
    admit_next_kernel();
    if (threadIdx.x == 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < steps; ++i) weights.load(i, 1, shared.loaded[i]);
    }

    int prefetch_step = min(p.sharing.lead / 4, steps - 1);
    float mask_scale = Math::kIsScaled ? __fdividef(1, mask_bound(p.mask_peaks)) : 1;
    int buffer = 0, loaded = 0;
    int line = __shfl_sync(~0u, transposing_offset(), threadIdx.x);  // or each step computes it
    auto await = [&](int i) {
      if (i == loaded) shared.loaded[loaded++].wait(0);
    };
    for (; walk.has(walk.tile); walk.tile = walk.next()) {
      Place place = walk.place(walk.tile);
      Fetched fetched(p.mask, mask_offset(p, place));
      Rows<Math, kWidth> rows(Lines(p.x, grid, place), p.eps);
      Fragment sums{};
      await(0);
      if constexpr (kOverlaps) rows.start(weights, 0, sums);

      float mask = p.mask.data ? fetched.value(p.mask) * mask_scale : 1;
      if (!place.is_inside(grid, threadIdx.x % kWarpPixels)) mask = 0;
      Factor masks[] = {Factor(__shfl_sync(~0u, mask, neighbour(0))),
                        Factor(__shfl_sync(~0u, mask, neighbour(1)))};

      auto use = [&](int i, const Fragment& values) {
        if (i == prefetch_step) prefetch(walk.next(), p.sharing.lead % 4);
        int step = weights.share.first + i;
        if (kStoresGates && step >= 2 * p.operand_steps) {
          StoredGates<Math>(p, walk.tile)
              .store(step - 2 * p.operand_steps, Gates<Math>::of(values));
          return;
        }
        cute::array<float, kPairs> products;
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kPairs; ++j) {
          products[j] = values[j] * Math::sigmoid(values[kPairs + j], masks[j / 2 % 2]);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int term = 0; term < Math::kTerms; ++term, buffer ^= 1) {
          char* staged = shared.buffers[walk.warpgroup][buffer];
          stage(walk, products, staged + line);
          if (!walk.is_leader()) continue;
          int is_block = step >= p.operand_steps;
          cute::SM90_TMA_STORE_4D::copy(&p.planes[is_block], staged, place.pixel,
                                        (step - is_block * p.operand_steps) * kStepChannels,
                                        place.item, term);
          cute::tma_store_arrive();
        }
      };

      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < steps - kOverlaps; ++i) {
        await(i + kOverlaps);
        if constexpr (kOverlaps) {
          Fragment values = rows.finish(weights, i, sums);
          CUTLASS_PRAGMA_UNROLL
          for (float& value : values) cute::warpgroup_fence_operand(value);
          rows.start(weights, i + 1, sums);
          use(i, values);
        } else {
          use(i, rows.project(weights, i));
        }
      }
      if constexpr (kOverlaps) use(steps - 1, rows.finish(weights, steps - 1, sums));
    }
    cute::tma_store_wait<0>();  // shared memory must outlive the stores
  }

 private:
  /// Each lane reads the mask of one of its warp's pixels.
  static CUTLASS_DEVICE int64_t mask_offset(const Params& p, const Place& place) {
    return place.offset(p.sharing.grid, p.mask, threadIdx.x % kWarpPixels);
  }

  /// Puts the next term of `products` into a buffer, ready for TMA.
  static CUTLASS_DEVICE void stage(const Walk<kWarpgroups>& walk,
                                   cute::array<float, kPairs>& products, char* line) {
    cute::array<uint32_t, kPairs / 2> pairs;
    take_term<typename Math::Element>(products, pairs);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs / 2; i += 4) {
      auto* to = reinterpret_cast<cute::uint128_t*>(line + i * 512);
      cute::SM90_U16x8_STSM_T::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], *to);
    }
    cute::tma_store_fence();  // TMA reads through the async proxy
    // One barrier says both that this buffer is full and that the other one is free.
    cute::tma_store_wait<0>();
    walk.sync();
  }
};

}  // namespace cudakern::trimul
