// Loader policy for a convolution, plain or transposed. A is the filter, and B the image by im2col.
//
// A stage holds one swizzled row of input channels (32, 64 or 128 bytes), for one tap. With a halo
// it holds a whole row of taps, a round each:
//
//   | B: TileN pixels [+ halo] | A: TileM channels, tap 0 | [tap 1] ... |
//
// A transposed convolution reads the same filter in place: along its other mode, and backwards.
#pragma once

#include "conv/ring.cuh"

namespace cudakern::conv {

template <class Tiling>
class ForwardLoader {
 public:
  using Params = ForwardLoaderParams;
  using Stages = Pool;

  static CUTLASS_DEVICE int stage_count(const Params& params) { return params.ring.stages; }

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    cute::prefetch_tma_descriptor(&params.image.map);
    cute::prefetch_tma_descriptor(&params.filter);
  }

  template <class Function>
  static CUTLASS_DEVICE void with_product(const Params& params, Pool& pool, int consumer,
                                          Function&& multiply) {
    if constexpr (sizeof(typename Tiling::Element) == 2) {
      if (!params.ring.a_k_major)
        return with_major<Major::MN>(params.ring, pool, consumer, multiply);
    }
    with_major<Major::K>(params.ring, pool, consumer, multiply);
  }

  CUTLASS_DEVICE ForwardLoader(const Params& params, const Work& work, Cluster cluster, Seat seat)
      : params_(params),
        phase_(params.phases[phase_of(work)]),
        image_(params.image, work.n * Tiling::kN, {seat.m, seat.column_mask(cluster)}),
        filter_sharers_{seat.n, seat.row_mask(cluster)},
        first_row_(work.m * Tiling::kM),
        group_(group_of(work)) {
    if (int rest = work.first_k_tile) {
      chunk_ = rest % params.chunks, rest /= params.chunks;
      along_ = rest % phase_.taps[0], rest /= phase_.taps[0];
      down_ = rest % phase_.taps[1], deep_ = rest / phase_.taps[1];
    }
  }

  CUTLASS_DEVICE int bytes() const { return params_.bytes; }

  /// Stages are loaded in order, so the loader counts them itself.
  CUTLASS_DEVICE void load(int, Pool& pool, int stage, uint64_t* full) {
    const Params& p = params_;
    char* to = pool.bytes + stage * p.ring.stage_bytes;
    int channel = phase_.first_channel + chunk_ * p.width;
    image_.load(group_ * p.group_channels + channel, phase_.offsets[0] + along_ * p.offset_steps[0],
                phase_.offsets[1] + down_ * p.offset_steps[1],
                phase_.offsets[2] + deep_ * p.offset_steps[2], to, full);

    int tap = phase_.first_tap + along_ * p.tap_steps[0] + down_ * p.tap_steps[1] +
              deep_ * p.tap_steps[2];
    load_filter(channel, tap, to + p.ring.a_offset, full);

    if (++chunk_ < p.chunks) return;
    chunk_ = 0;
    if (++along_ < phase_.taps[0]) return;
    along_ = 0;
    if (++down_ == phase_.taps[1]) down_ = 0, ++deep_;
  }

 private:
  template <Major kMajor, class Function>
  static CUTLASS_DEVICE void with_major(const Ring& ring, Pool& pool, int consumer,
                                        Function& multiply) {
    if (ring.steps == 4) {
      with_steps<Tiling, kMajor, Major::K, 4>(ring, pool, consumer, multiply);
    } else if (ring.steps == 2) {
      with_steps<Tiling, kMajor, Major::K, 2>(ring, pool, consumer, multiply);
    } else {
      with_steps<Tiling, kMajor, Major::K, 1>(ring, pool, consumer, multiply);
    }
  }

  /// K-major, one box spans the tile. Otherwise a box is 64 of its channels wide.
  CUTLASS_DEVICE void load_filter(int channel, int tap, char* to, uint64_t* full) const {
    const Params& p = params_;
    int inner = p.ring.a_k_major ? channel : first_row_;
    int outer =
        (p.ring.a_k_major ? first_row_ : channel) + filter_sharers_.index * p.filter_slice_rows;
    to += filter_sharers_.index * p.filter_slice_bytes;
    auto by = [&](auto tma, auto... mask) {
      int round = 0;
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        CUTLASS_PRAGMA_UNROLL
        for (int box = 0; box < Tiling::kM / kBlockChannels; ++box) {
          if (box > 0 && box >= p.filter_boxes) break;
          tma.copy(&p.filter, full, mask..., sm90::kEvictNormal, to + box * p.ring.a_block_bytes,
                   inner + box * kBlockChannels, outer, tap, group_);
        }
        to += p.filter_tap_bytes, tap += p.tap_steps[0];
      } while (++round < p.ring.rounds);
    };
    if (filter_sharers_.are_several()) {
      by(cute::SM90_TMA_LOAD_MULTICAST_4D{}, filter_sharers_.mask);
    } else {
      by(cute::SM90_TMA_LOAD_4D{});
    }
  }

  const Params& params_;
  const Phase& phase_;
  ImageCursor image_;
  Sharers filter_sharers_;
  int first_row_, group_;
  int chunk_ = 0, along_ = 0, down_ = 0, deep_ = 0;
};

}  // namespace cudakern::conv
