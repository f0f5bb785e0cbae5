// The loader policy of the forward or transposed convolution on Hopper. Operand A is the filter,
// and B is the image, which TMA reads in im2col mode.
//
// A stage holds one swizzled row of input channels (32, 64 or 128 bytes), for one tap. With a halo
// it holds a whole row of taps, a round each:
//
//   | B: TileN pixels [+ halo] | A: TileM channels, tap 0 | [tap 1] ... |
//
// A transposed convolution reads the same filter in place, with the two channel modes swapped and
// the taps in reverse.
#pragma once

#include "conv/ring.cuh"

namespace cudakern::conv {

template <class Tiling>
class ForwardLoader {
 public:
  using Params = ForwardLoaderParams;
  using Stages = Pool;
  static constexpr int kProducers = 2;  // for the image, and for the filter
  static constexpr bool kMayConvert = false;

  static CUTLASS_DEVICE int stage_count(const Params& params) { return params.ring.stages; }

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    cute::prefetch_tma_descriptor(&params.image.map);
    cute::prefetch_tma_descriptor(&params.filter);
  }

  template <class Function>
  static CUTLASS_DEVICE void with_mainloop(const Params& params, Pool& pool, int consumer,
                                           Function&& multiply) {
    if constexpr (sizeof(typename Tiling::Element) == 2) {
      if (!params.ring.a_k_major)
        return with_major<Major::MN>(params.ring, pool, consumer, multiply);
    }
    with_major<Major::K>(params.ring, pool, consumer, multiply);
  }

  CUTLASS_DEVICE ForwardLoader(const Params& params, const Work& work, Cluster cluster,
                               ClusterCoord cluster_coord)
      : params_(params),
        work_(work),
        cluster_(cluster),
        cluster_coord_(cluster_coord),
        phase_(params.phases[phase_of(work)]) {
    if (int rest = work.first_k_tile) {
      start_[0] = rest % params.chunks, rest /= params.chunks;
      start_[1] = rest % phase_.taps[0], rest /= phase_.taps[0];
      start_[2] = rest % phase_.taps[1], start_[3] = rest / phase_.taps[1];
    }
  }

  template <class Acquire>
  CUTLASS_DEVICE void load(int producer, Pool& pool, Acquire&& acquire) const {
    producer == 0 ? load_image(pool, acquire) : load_filter(pool, acquire);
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

  /// Calls `body(channel, along, down, deep)` for each stage. The four coordinates start at
  /// `first`, and the last three advance by `steps`.
  template <class Body>
  CUTLASS_DEVICE void for_each_stage(const int (&first)[4], const int (&steps)[kAxes],
                                     Body&& body) const {
    WrappingCounter channel(first[0] + phase_.first_channel, params_.width, params_.chunks,
                            start_[0]);
    WrappingCounter along(first[1], steps[0], phase_.taps[0], start_[1]),
        down(first[2], steps[1], phase_.taps[1], start_[2]);
    int deep = first[3] + start_[3] * steps[2], left = work_.k_tiles;
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      body(channel.value, along.value, down.value, deep);
      deep += down.advance(along.advance(channel.advance())) ? steps[2] : 0;
    } while (--left);
  }

  template <class Acquire>
  CUTLASS_DEVICE void load_image(Pool& pool, Acquire& acquire) const {
    const Params& p = params_;
    MulticastGroup sharers{cluster_coord_.m, cluster_coord_.column_mask(cluster_)};
    Point corner = corner_of(p.image, work_.n * Tiling::kN, sharers);
    int first[] = {group_of(work_) * p.group_channels, phase_.offsets[0], phase_.offsets[1],
                   phase_.offsets[2]};
    with_image_copy(p.image, sharers, [&](auto copy) {
      for_each_stage(first, p.offset_steps, [&](int channel, int along, int down, int deep) {
        auto [stage, full] = acquire(p.image_bytes);
        copy(full, pool.bytes + stage * p.ring.stage_bytes, channel, corner, along, down, deep);
      });
    });
  }

  /// If the filter is K-major, one box spans the tile. Otherwise a box is 64 of its channels wide.
  template <class Acquire>
  CUTLASS_DEVICE void load_filter(Pool& pool, Acquire& acquire) const {
    const Params& p = params_;
    MulticastGroup sharers{cluster_coord_.n, cluster_coord_.row_mask(cluster_)};
    char* slice = pool.bytes + p.ring.a_offset + sharers.index * p.filter_slice_bytes;
    int row = work_.m * Tiling::kM;
    auto by = [&](auto tma, auto... mask) {
      for_each_stage(
          {0, phase_.first_tap, 0, 0}, p.tap_steps,
          [&](int channel, int along, int down, int deep) {
            int inner = p.ring.a_k_major ? channel : row, tap = along + down + deep, round = 0;
            int outer = (p.ring.a_k_major ? row : channel) + sharers.index * p.filter_slice_rows;
            auto [stage, full] = acquire(p.filter_bytes);
            char* to = slice + stage * p.ring.stage_bytes;
            CUTLASS_PRAGMA_NO_UNROLL
            do {
              CUTLASS_PRAGMA_UNROLL
              for (int box = 0; box < Tiling::kM / kBlockChannels; ++box) {
                if (box > 0 && box >= p.filter_boxes) break;
                tma.copy(&p.filter, full, mask..., sm90::kEvictNormal,
                         to + box * p.ring.a_block_bytes, inner + box * kBlockChannels, outer, tap,
                         group_of(work_));
              }
              to += p.filter_tap_bytes, tap += p.tap_steps[0];
            } while (++round < p.ring.rounds);
          });
    };
    if (sharers.are_several()) {
      by(cute::SM90_TMA_LOAD_MULTICAST_4D{}, sharers.mask);
    } else {
      by(cute::SM90_TMA_LOAD_4D{});
    }
  }

  const Params& params_;
  const Work& work_;
  Cluster cluster_;
  ClusterCoord cluster_coord_;
  const Phase& phase_;
  int start_[4] = {};  // of a split
};

}  // namespace cudakern::conv
