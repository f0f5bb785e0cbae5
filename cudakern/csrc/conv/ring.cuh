// What the two loaders share: a ring whose stages the host lays out, and TMA's walk over an image.
//
// A swizzle follows the shared-memory address, so a wgmma may start at any row of a box. One box of
// pixels, with a halo, so serves all the taps along a row of the filter.
#pragma once

#include "conv/scheduler.cuh"
#include "cute/arch/copy_sm90_tma.hpp"
#include "sm90/tiling.cuh"

namespace cudakern::conv {

using sm90::Major;

struct Pool {
  alignas(1024) char bytes[kPoolBytes];
};

/// Calls the skeleton's `multiply` with a main loop of `kSteps` wgmmas a pass and a round.
template <class Tiling, Major kMajorA, Major kMajorB, int kSteps, class Function>
CUTLASS_DEVICE void with_steps(const Ring& ring, Pool& pool, int consumer, Function& multiply) {
  using namespace cute;
  uint32_t base = cast_smem_ptr_to_uint(pool.bytes) % (1 << 18) / 16,
           block = uint32_t(ring.a_block_bytes) / 16;
  uint32_t first_a = ring.a.low + base + consumer % Tiling::kConsumersPerTile * block;
  uint32_t first_b = ring.b.low + base, pitch = uint32_t(ring.stage_bytes) / 16;
  auto descriptor = [](uint32_t low, uint32_t high) {
    auto tensor = make_tensor<uint64_t>(Int<1>{});
    tensor(0) = uint64_t{high} << 32 | low;
    return tensor;
  };

  multiply(ring.rounds, [&](int stage, int round, bool is_first, auto& sums) {
    typename Tiling::template Mma<kMajorA, kMajorB>::Atom atom;
    atom.accumulate_ = is_first ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
    uint32_t a = first_a + stage * pitch + round * ring.a.round;
    uint32_t b = first_b + stage * pitch + round * ring.b.round;
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kSteps; ++step, a += ring.a.step, b += ring.b.step) {
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < Tiling::kPasses; ++pass) {
        auto rows = sums(_, pass, 0);
        atom.call(descriptor(a + pass * Tiling::kConsumersPerTile * block, ring.a.high),
                  descriptor(b, ring.b.high), rows);
      }
      atom.accumulate_ = GMMA::ScaleOut::One;
    }
  });
}

/// The blocks of a cluster that want the same box. Each loads a slice, and multicasts it.
struct Sharers {
  int index;
  uint16_t mask;

  CUTLASS_DEVICE bool are_several() const { return mask & (mask - 1); }
};

/// This block's slice of the boxes that start at one pixel of a raster.
class ImageCursor {
 public:
  CUTLASS_DEVICE ImageCursor(const ImageWalk& walk, int pixel, Sharers sharers)
      : walk_(walk), sharers_(sharers) {
    pixel += sharers.index * walk.slice_pixels;
    point_.item = pixel;
    if (walk.rank == 2) return;
    point_ = walk.raster.locate(pixel);
    CUTLASS_PRAGMA_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      point_.at[axis] = point_.at[axis] * walk.step[axis] + walk.corner[axis];
    }
  }

  /// What lies outside the image arrives as zeros, which is the convolution's padding.
  CUTLASS_DEVICE void load(int channel, uint16_t along, uint16_t down, uint16_t deep, char* box,
                           uint64_t* full) const {
    using namespace cute;
    const void* map = &walk_.map;
    char* to = box + sharers_.index * walk_.slice_bytes;
    int w = point_.at[0], h = point_.at[1], d = point_.at[2], n = point_.item;
    auto by = [&](auto tiled, auto im2col, auto... mask) {
      if (walk_.rank == 4) {
        im2col.copy(map, full, mask..., to, channel, w, h, n, along, down);
      } else if (walk_.rank == 2) {
        tiled.copy(map, full, mask..., sm90::kEvictNormal, to, channel, n, 0, 0);
      } else if (walk_.rank == 5) {
        im2col.copy(map, full, mask..., to, channel, w, h, d, n, along, down, deep);
      } else {
        im2col.copy(map, full, mask..., to, channel, w, n, along);
      }
    };
    if (sharers_.are_several()) {
      by(SM90_TMA_LOAD_MULTICAST_4D{}, SM90_TMA_LOAD_IM2COL_MULTICAST{}, sharers_.mask);
    } else {
      by(SM90_TMA_LOAD_4D{}, SM90_TMA_LOAD_IM2COL{});
    }
  }

 private:
  const ImageWalk& walk_;
  Sharers sharers_;
  Point point_;
};

}  // namespace cudakern::conv
