// The first stage: a, b = mask * sigmoid(g(z)) * p(z) as planes, where z is the normalised x.
//
// A warpgroup loads a tile of x straight into registers and normalises it there. Each step is one
// product over the values and the gates of 32 channels. Steps past a and b are the last gate's, if
// emit does not recompute it. A branch costs a warp about as much as a wgmma, so a step has none.
//
//   | for each warpgroup, its buffers | loaded[step] |   <- constants | matrices -> |
#pragma once

#include "core/overlap.cuh"
#include "trimul/gates.cuh"
#include "trimul/held_rows.cuh"
#include "trimul/mask.cuh"
#include "trimul/planes.cuh"
#include "trimul/streamed_rows.cuh"

namespace cudakern::trimul {

/// kWidth is the most channels of x that it holds, or 0 to stream them.
template <class Math_, int kWidth_, bool kStoresGates, int kWarpgroups_, int kPanelBytes_>
struct Project {
  using Math = Math_;
  using Gpu = typename Math::Gpu;
  using Barrier = typename Gpu::Barrier;
  using PlaneWriter = trimul::PlaneWriter<Gpu>;
  using Params = ProjectParams;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_, kPanelBytes = kPanelBytes_;
  static constexpr int kMostSteps = 32;
  static_assert(kPanelBytes <= kMostSteps * kSlabBytes, "each step has a barrier");

  /// The fewest bytes from `bytes` up that take the panel to a multiple of 1,024.
  CUTLASS_HOST_DEVICE static constexpr int aligned(int bytes) {
    constexpr int kBefore = kMostSteps * sizeof(Barrier);
    return (kBefore + bytes + 1023) / 1024 * 1024 - kBefore;
  }

  struct Shared {
    alignas(1024) char buffers[kWarpgroups][PlaneWriter::kBytes];
    Barrier loaded[kMostSteps];
    char panel[aligned(kPanelBytes)];
  };

  static CUTLASS_DEVICE void run(const Params& p, Shared& shared) {
    if (threadIdx.x < kMostSteps) {
      Gpu::initialise(shared.loaded[threadIdx.x], 1);
      Gpu::publish_barriers();
    }
    sync_and_fetch(p);
    Walk walk(p.sharing, kWarpgroups);
    const Grid& grid = p.sharing.grid;
    // memcheck takes a bias to span twice its bytes, so the constants cannot come last.
    Share held = walk.share(p.panel.steps);
    char *low = shared.panel + aligned(held.count * kConstantBytes), *high = low;
    Resident<Math> weights(p.panel, held, low, high);

    Gpu::load_steps(weights, shared.loaded, walk, kWarpgroups - 1, p.admits_early);

    float mask_scale = 1;
    int loaded = 0;
    auto await = [&](int steps) {
      CUTLASS_PRAGMA_NO_UNROLL
      while (__builtin_expect(loaded < steps, false)) Gpu::await_weights(shared.loaded[loaded++]);
    };
    // Steps are counted from this block's first.
    int skipped = p.first_step + weights.share.first, gates_from = 2 * p.planes.steps - skipped;
    for (int turn = 0; walk.has(walk.tile); walk.tile = walk.next()) {
      Place place = walk.place(walk.tile);
      // The mask is in flight along with x, unless the rows need its registers.
      constexpr bool kHasRoom = kWidth / 2 + 16 < spare_registers(kWarpgroups);
      Fetched fetched;
      if (kHasRoom) fetched = {p.mask, mask_offset(p, place)};
      Rows rows(Lines(p.x, grid, place), p.eps);
      if (!kHasRoom) fetched = {p.mask, mask_offset(p, place)};
      if (loaded == 0) {
        wait_for_previous_kernel();
        if (Math::kIsScaled) mask_scale = reciprocal(mask_bound(p.mask_peaks));
      }
      float mask = p.mask.data ? fetched.value(p.mask) * mask_scale : 1;
      if (!place.is_inside(grid, thread_index() % kWarpPixels)) mask = 0;
      Factor masks[] = {Factor(__shfl_sync(~0u, mask, neighbour(0))),
                        Factor(__shfl_sync(~0u, mask, neighbour(1)))};
      PlaneWriter planes(p.planes, walk, place, shared.buffers[walk.warpgroup]);

      // The next tile is asked for half way: any sooner, and L2 may drop it again.
      Share share = walk.share(p.panel.steps, turn);
      int step = share.first - weights.share.first, end = step + share.count;
      turn = turn + 1 < p.sharing.turns ? turn + 1 : 0;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int stop = step + (share.count - 1) / 2;; stop = end) {
        await(stop);
        CUTLASS_PRAGMA_NO_UNROLL
        for (; step < (kStoresGates ? min(stop, gates_from) : stop); ++step) {
          operand_step(rows, weights, step, masks, planes, skipped + step);
        }
        CUTLASS_PRAGMA_NO_UNROLL
        for (; kStoresGates && step < stop; ++step) {
          StoredGates<Math>(p, walk.tile)
              .store(step - gates_from, Gates<Math>::of(project(rows, weights, step)));
        }
        if (stop == end) break;
        if (walk.has(walk.next())) prefetch(p, walk.place(walk.next()));
      }
      planes.flush();
    }
    if (loaded > 0) await(weights.share.count);  // shared memory must outlive the copies
  }

 private:
  using Factor = typename Math::Factor;
  using Rows = std::conditional_t<kWidth == 0, StreamedRows<Math>,
                                  HeldRows<Math, kWidth, spare_registers(kWarpgroups)>>;

  template <class Meanwhile = Nothing>
  static CUTLASS_DEVICE Fragment project(Rows& rows, const Resident<Math>& weights, int step,
                                         Meanwhile meanwhile = {}) {
    if constexpr (kWidth > 0) {
      return rows.project(weights, step, meanwhile);
    } else {
      meanwhile();
      Fragment sums = rows.project(weights, step);
      if (Math::kTerms == 2) weights.scale(step, sums);
      return sums;
    }
  }

  static CUTLASS_DEVICE void operand_step(Rows& rows, const Resident<Math>& weights, int step,
                                          const Factor (&masks)[2], PlaneWriter& planes,
                                          int step_of_planes) {
    Fragment sums = project(rows, weights, step, [&] { planes.flush(); });
    cute::array<float, kPairs> products;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      products[i] = sums[i] * Math::sigmoid(sums[kPairs + i], masks[i / 2 % 2]);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int term = 0; term < Math::kTerms; ++term) {
      if (term > 0) planes.flush();
      planes.template write<typename Math::Element>(products, step_of_planes, term);
    }
  }

  /// Each lane reads the mask of one of its warp's pixels.
  static CUTLASS_DEVICE int64_t mask_offset(const Params& p, const Place& place) {
    return place.offset<uint32_t>(p.sharing.grid, p.mask, thread_index() % kWarpPixels);
  }

  static CUTLASS_DEVICE void prefetch(const Params& p, const Place& place) {
    prefetch_pixels(p.x, p.sharing.grid, place);
    if (p.mask.data) prefetch_line(p.mask.data + mask_offset(p, place));
  }
};

}  // namespace cudakern::trimul
