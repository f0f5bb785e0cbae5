// The loader policy of the weight's gradient on Hopper, whose K runs over the pixels. Operand A is
// the output's gradient, and B is the image, which TMA reads in im2col mode. Both are MN-major, and
// a stage holds 64 pixels of each:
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
  static constexpr int kProducers = 4;  // one for A, and three that share the boxes of B
  static constexpr bool kMayConvert = false;

  static CUTLASS_DEVICE int stage_count(const Params& params) { return params.ring.stages; }

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    cute::prefetch_tma_descriptor(&params.image.map);
    cute::prefetch_tma_descriptor(&params.grad.map);
  }

  template <class Function>
  static CUTLASS_DEVICE void with_mainloop(const Params& params, Pool& pool, int consumer,
                                           Function&& multiply) {
    with_steps<Tiling, Major::MN, Major::MN, kStagePixels / 16>(params.ring, pool, consumer,
                                                                multiply);
  }

  CUTLASS_DEVICE GradientLoader(const Params& params, const Work& work, Cluster cluster,
                                ClusterCoord cluster_coord)
      : params_(params), work_(work), cluster_(cluster), cluster_coord_(cluster_coord) {}

  /// Boxes past the edges are not loaded. Their stale data reaches only accumulators that are never
  /// stored.
  template <class Acquire>
  CUTLASS_DEVICE void load(int producer, Pool& pool, Acquire&& acquire) const {
    const Params& p = params_;
    if (producer == 0) {
      int row = work_.m * Tiling::kM,
          blocks = (p.grad_group_channels - row + kBlockChannels - 1) / kBlockChannels;
      Boxes boxes{max(0, min(kBlocks, blocks)),
                  p.grad_box_bytes,
                  p.ring.a_offset,
                  {0, 1, 1, 0},
                  {group_of(work_) * p.grad_group_channels + row, kBlockChannels, kBlocks, 0},
                  {0, 1, 1, 0},
                  0};
      return load_boxes(p.grad, {cluster_coord_.n, cluster_coord_.row_mask(cluster_)}, boxes, pool,
                        acquire);
    }
    int share = (p.tile_boxes + kProducers - 2) / (kProducers - 1),
        skipped = (producer - 1) * share;
    int first = work_.n * p.tile_boxes + skipped, rest, along, chunk, down, deep;
    p.taps_along(rest, along, first);
    p.chunks(rest, chunk, rest);
    p.taps_down(deep, down, rest);
    Boxes boxes{max(0, min(min(share, p.tile_boxes - skipped), p.boxes - first)),
                p.image_box_bytes,
                skipped * p.image_box_bytes,
                {0, p.offset_steps[0], p.taps_along.divisor, along},
                {group_of(work_) * p.image_group_channels, p.width, p.chunks.divisor, chunk},
                {0, p.offset_steps[1], p.taps_down.divisor, down},
                deep * p.offset_steps[2]};
    load_boxes(p.image, {cluster_coord_.m, cluster_coord_.column_mask(cluster_)}, boxes, pool,
               acquire);
  }

 private:
  /// One producer's part of each stage.
  struct Boxes {
    int count, bytes, offset;
    WrappingCounter along, channel, down;
    int deep;
  };

  template <class Acquire>
  CUTLASS_DEVICE void load_boxes(const TmaImage& tma_image, MulticastGroup sharers,
                                 const Boxes& boxes, Pool& pool, Acquire& acquire) const {
    with_image_copy(tma_image, sharers, [&](auto copy) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int k = work_.first_k_tile; k < work_.first_k_tile + work_.k_tiles; ++k) {
        Point corner = corner_of(tma_image, k * kStagePixels, sharers);
        auto [stage, full] = acquire(boxes.count * boxes.bytes);
        Boxes at = boxes;
        CUTLASS_PRAGMA_NO_UNROLL
        for (at.offset += stage * params_.ring.stage_bytes; at.count > 0;
             --at.count, at.offset += at.bytes) {
          copy(full, pool.bytes + at.offset, at.channel.value, corner, at.along.value,
               at.down.value, at.deep);
          at.deep +=
              at.down.advance(at.channel.advance(at.along.advance())) ? params_.offset_steps[2] : 0;
        }
      }
    });
  }

  const Params& params_;
  const Work& work_;
  Cluster cluster_;
  ClusterCoord cluster_coord_;
};

}  // namespace cudakern::conv
