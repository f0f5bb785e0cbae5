// Loader policy for the weight's gradient, which sums over pixels. A is the output's gradient, and
// B the image by im2col. Both are MN-major, and a stage holds 64 pixels of each:
//
//   | B: a box for each (tap, row of channels) of the tile | A: a box for each 64 channels |
//
// With a halo, the tile's taps are one row of the filter, and overlap in a single box.
#pragma once

#include "conv/ring.cuh"

namespace cudakern::conv {

template <class Tiling>
class GradientLoader {
  static constexpr int kBlocks = Tiling::kM / kBlockChannels;

 public:
  using Params = GradientLoaderParams;
  using Stages = Pool;

  static CUTLASS_DEVICE int stage_count(const Params& params) { return params.ring.stages; }

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    cute::prefetch_tma_descriptor(&params.image.map);
    cute::prefetch_tma_descriptor(&params.grad.map);
  }

  template <class Function>
  static CUTLASS_DEVICE void with_product(const Params& params, Pool& pool, int consumer,
                                          Function&& multiply) {
    with_steps<Tiling, Major::MN, Major::MN, kStagePixels / 16>(params.ring, pool, consumer,
                                                                multiply);
  }

  /// Boxes past the edges are not loaded. Their old bits reach only sums that nothing reads.
  CUTLASS_DEVICE GradientLoader(const Params& params, const Work& work, Cluster cluster, Seat seat)
      : params_(params),
        image_sharers_{seat.m, seat.column_mask(cluster)},
        grad_sharers_{seat.n, seat.row_mask(cluster)},
        first_box_(work.n * params.tile_boxes),
        boxes_(max(0, min(params.tile_boxes, params.boxes - first_box_))),
        image_channel_(group_of(work) * params.image_group_channels),
        grad_channel_(group_of(work) * params.grad_group_channels + work.m * Tiling::kM) {
    int rest = params.grad_group_channels - work.m * Tiling::kM;
    blocks_ = max(0, min(kBlocks, (rest + kBlockChannels - 1) / kBlockChannels));
  }

  CUTLASS_DEVICE int bytes() const {
    return boxes_ * params_.image_box_bytes + blocks_ * params_.grad_box_bytes;
  }

  CUTLASS_DEVICE void load(int k_tile, Pool& pool, int stage, uint64_t* full) const {
    const Params& p = params_;
    char* to = pool.bytes + stage * p.ring.stage_bytes;
    ImageCursor grad(p.grad, k_tile * kStagePixels, grad_sharers_);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < blocks_; ++block) {
      grad.load(grad_channel_ + block * kBlockChannels, 0, 0, 0,
                to + p.ring.a_offset + block * p.ring.a_block_bytes, full);
    }

    ImageCursor image(p.image, k_tile * kStagePixels, image_sharers_);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int box = 0; box < boxes_; ++box) {
      int rest, along, chunk, down, deep;
      p.taps_along(rest, along, first_box_ + box);
      p.chunks(rest, chunk, rest);
      p.taps_down(deep, down, rest);
      image.load(image_channel_ + chunk * p.width, along * p.offset_steps[0],
                 down * p.offset_steps[1], deep * p.offset_steps[2], to + box * p.image_box_pitch,
                 full);
    }
  }

 private:
  const Params& params_;
  Sharers image_sharers_, grad_sharers_;
  int first_box_, boxes_, blocks_;
  int image_channel_, grad_channel_;
};

}  // namespace cudakern::conv
