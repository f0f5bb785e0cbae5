// The first stage: a, b = mask * sigmoid(g(z)) * p(z) as planes, where z is the normalised x.
//
// A warpgroup loads a tile of x straight into registers and normalises it there. Each step is one
// wgmma over the values and the gates of 32 channels. Their products are transposed into a buffer
// by stmatrix, and TMA stores it as a 128-byte line in each of 32 planes. Steps past a and b are
// the last gate's, if emit does not recompute it.
//
//   | for each warpgroup, buffer 0, buffer 1 | matrices ->        <- constants | loaded[step] |
#pragma once

#include "core/overlap.cuh"
#include "cute/arch/copy_sm90.hpp"
#include "trimul/gates.cuh"
#include "trimul/mask.cuh"

namespace cudakern::trimul {

/// A warpgroup's two buffers on the way to the planes. One is filled while TMA reads the other.
class PlaneWriter {
 public:
  static constexpr int kBufferBytes = kStepChannels * kTilePixels * 2;

  /// Where a buffer goes. Steps are the panel's.
  struct Target {
    int step, pixel, item, term;
  };

  CUTLASS_DEVICE PlaneWriter(const ProjectParams& params, const Walk& walk, char* buffers)
      : p_(params),
        walk_(walk),
        buffers_(buffers),
        // The shuffle keeps it in a register, or each step would compute it again.
        line_(__shfl_sync(~0u, transposing_offset(), threadIdx.x)) {}

  /// Takes the next term of `products`. flush() must come between two calls.
  template <class Element>
  CUTLASS_DEVICE void write(cute::array<float, kPairs>& products, Target target) {
    cute::array<uint32_t, kPairs / 2> pairs;
    take_term<Element>(products, pairs);
    current_ ^= kBufferBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs / 2; i += 4) {
      auto* to = reinterpret_cast<cute::uint128_t*>(buffers_ + current_ + line_ + i * 512);
      cute::SM90_U16x8_STSM_T::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], *to);
    }
    pending_ = target;
  }

  /// Sends off what was last written. It is nearly free right after a wgmma, which aligns the warps.
  CUTLASS_DEVICE void flush() {
    cute::tma_store_fence();  // TMA reads through the async proxy
    // One barrier says both that this buffer is full and that the other one is free.
    cute::tma_store_wait<0>();
    walk_.sync();
    if (pending_.step >= 0 && walk_.is_leader()) {
      int is_block = pending_.step >= p_.operand_steps;
      int channel = (pending_.step - (is_block ? p_.operand_steps : 0)) * kStepChannels;
      cute::SM90_TMA_STORE_4D::copy(&p_.planes[is_block], buffers_ + current_, pending_.pixel,
                                    channel, pending_.item, pending_.term);
      cute::tma_store_arrive();
    }
    pending_.step = -1;
  }

 private:
  const ProjectParams& p_;
  const Walk& walk_;
  char* buffers_;
  int line_, current_ = 0;
  Target pending_{-1, 0, 0, 0};
};

/// kWidth is the most channels of x that it holds, or 0 to stream them.
template <class Math_, int kWidth_, bool kStoresGates, int kWarpgroups_, int kPanelBytes_>
struct Project {
  using Math = Math_;
  using Params = ProjectParams;
  using Factor = typename Math::Factor;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  using Rows = std::conditional_t<kWidth == 0, StreamedRows<Math>,
                                  HeldRows<Math, kWidth, spare_registers(kWarpgroups)>>;

  struct Shared {
    alignas(1024) char buffers[kWarpgroups][2 * PlaneWriter::kBufferBytes];
    char panel[kPanelBytes];
    Barrier loaded[32];
  };
  static_assert(kPanelBytes <= 32 * kSlabBytes, "each step has a barrier");

  static CUTLASS_DEVICE void run(const Params& p, Shared& shared) {
    Walk walk(p.sharing, kWarpgroups);
    const Grid& grid = p.sharing.grid;
    char *low = shared.panel, *high = low + kPanelBytes;
    Resident<Math> weights(p.panel, walk.share(p.first_step, p.steps), low, high);
    PlaneWriter planes(p, walk, shared.buffers[walk.warpgroup]);
    int steps = weights.share.count;

    // The kernel before this one admits it only after its own wait, and writes neither these pixels
    // of x nor the mask. So the first tiles need not wait for the weights to be packed.
    if (threadIdx.x < 32) {
      shared.loaded[threadIdx.x].init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    if (walk.warpgroup == kWarpgroups - 1 && walk.is_leader()) {
      for (const CUtensorMap& map : p.planes) cute::prefetch_tma_descriptor(&map);
      wait_for_previous_kernel();
      admit_next_kernel();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < steps; ++i) weights.load(i, 1, shared.loaded[i]);
    }

    int prefetch_step = min(p.sharing.lead - 1, steps - 1);
    float mask_scale = 1;
    for (bool is_first = true; walk.has(walk.tile); walk.tile = walk.next(), is_first = false) {
      Place place = walk.place(walk.tile);
      Fetched fetched(p.mask, mask_offset(p, place));
      Rows rows(Lines(p.x, grid, place), p.eps);
      if (is_first) {
        wait_for_previous_kernel();
        if (Math::kIsScaled) mask_scale = reciprocal(mask_bound(p.mask_peaks));
      }
      float mask = p.mask.data ? fetched.value(p.mask) * mask_scale : 1;
      if (!place.is_inside(grid, threadIdx.x % kWarpPixels)) mask = 0;
      Factor masks[] = {Factor(__shfl_sync(~0u, mask, neighbour(0))),
                        Factor(__shfl_sync(~0u, mask, neighbour(1)))};

      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < steps; ++i) {
        if (__builtin_expect(is_first, false)) shared.loaded[i].wait(0);
        Fragment sums;
        if constexpr (kWidth > 0) {
          sums = rows.project(weights, i, [&] {
            planes.flush();
            if (i == prefetch_step && walk.has(walk.next())) prefetch(p, walk.place(walk.next()));
          });
        } else {
          sums = rows.project(weights, i);
          if (Math::kTerms == 2) weights.scale(i, sums);
        }

        int step = weights.share.first + i;
        if (kStoresGates && step >= 2 * p.operand_steps) {
          StoredGates<Math>(p, walk.tile).store(step - 2 * p.operand_steps, Gates<Math>::of(sums));
          continue;
        }
        cute::array<float, kPairs> products;
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kPairs; ++j) {
          products[j] = sums[j] * Math::sigmoid(sums[kPairs + j], masks[j / 2 % 2]);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int term = 0; term < Math::kTerms; ++term) {
          if (kWidth == 0) planes.flush();
          planes.write<typename Math::Element>(products, {step, place.pixel, place.item, term});
        }
      }
    }
    planes.flush();
    cute::tma_store_wait<0>();  // shared memory must outlive the stores
  }

 private:
  /// Each lane reads the mask of one of its warp's pixels.
  static CUTLASS_DEVICE int64_t mask_offset(const Params& p, const Place& place) {
    return place.offset<uint32_t>(p.sharing.grid, p.mask, threadIdx.x % kWarpPixels);
  }

  static CUTLASS_DEVICE void prefetch(const Params& p, const Place& place) {
    prefetch_pixels<kWidth>(p.x, p.sharing.grid, place);
    if (p.mask.data) prefetch_line(p.mask.data + mask_offset(p, place));
  }
};

}  // namespace cudakern::trimul
