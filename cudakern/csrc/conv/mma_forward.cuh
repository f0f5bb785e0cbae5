// The portable skeleton as a convolution, plain or transposed.
//
// A is the image and B the filter, both K-major. K runs through a group's channels, in whole
// vectors, and then through the taps. A thread copies the same vector of K for each of its rows, so
// it finds one tap a stage.
#pragma once

#include "conv/affine.cuh"
#include "conv/gather.cuh"
#include "conv/mma.hpp"
#include "sm80/runs.cuh"
#include "sm90/tile_scheduler.cuh"

namespace cudakern::conv {

template <class Tiling>
class GatheringLoader {
 public:
  using A = sm80::Panel<Tiling, sm80::Side::a, sm80::Major::k>;
  using B = sm80::Panel<Tiling, sm80::Side::b, sm80::Major::k>;

  CUTE_DEVICE GatheringLoader(const MmaForwardParams& p, const sm90::Work& work)
      : p_(p),
        taps_(p.phases[work.batch[0]].taps),
        index_(work.first_k_tile * A::kVectors + A::vector()),
        end_(min(taps_.count, (work.first_k_tile + work.k_tiles) * A::kVectors)),
        tap_(p.image, taps_, index_, end_) {
    const Lattice& positions = p.image.positions;
    CUTE_UNROLL
    for (int i = 0; i < A::kCopies; ++i) {  // rows past the end repeat the last
      int row = min(work.m * Tiling::kM + A::line() + i * A::kLineStep, positions.count - 1);
      positions_[i] =
          positions.site(positions.digits.locate(row)).plus(work.batch[1], p.image.group);
    }
    int channel = work.n * Tiling::kN + B::line();
    filter_ = (work.batch[1] * p.channels + channel) * p.filter_pitch;
    channels_ = p.channels - channel;
  }

  /// In elements; the same for all threads.
  CUTE_DEVICE int depth() const { return (end_ - index_ + A::vector()) * A::kVectorElements; }

  CUTE_DEVICE sm80::Vector a(int i) const { return tap_.at(p_.image, positions_[i]); }

  CUTE_DEVICE sm80::Vector b(int i) const {
    return {p_.filter + (filter_ + tap_.site.filter + i * B::kLineStep * p_.filter_pitch),
            i * B::kLineStep < channels_ ? tap_.bytes : 0};
  }

  CUTE_DEVICE void advance() { tap_ = {p_.image, taps_, index_ += A::kVectors, end_}; }

 private:
  const MmaForwardParams& p_;
  const Lattice& taps_;
  int index_, end_;
  Tap tap_;
  uint32_t filter_;
  int channels_;  // from this thread's first on
  Site positions_[A::kCopies];
};

/// The output's pixel that a position makes; -1 if there is none.
CUTE_DEVICE int pixel_of(const MmaForwardParams& p, int phase, int position) {
  if (position >= p.image.positions.count) return -1;
  if (p.is_flat) return position;
  Point point = p.image.positions.digits.locate(position);
  int pixel = point.item;
  CUTE_UNROLL
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    int at = point.at[axis] * p.scale[axis] + p.phases[phase].shift.at[axis];
    if (at >= p.size[axis]) return -1;
    pixel = pixel * p.size[axis] + at;
  }
  return pixel;
}

template <class Tiling>
CUTE_DEVICE void finish_tile(const MmaForwardParams& p, const sm90::Work& work,
                             const typename Tiling::Accumulator& sums) {
  using Element = typename Tiling::Element;
  using Run = sm80::Run<Element>;
  struct Fetched {
    int pixel;
    Run residual;
  };

  int within = work.n * Tiling::kN + sm80::Runs<Tiling>::column(), count = p.channels - within;
  int first = work.batch[1] * p.channels;
  // Each lane works out the lines of a few of its warp's channels, and shares them.
  constexpr int kEach = (Tiling::kWarpN + 31) / 32;
  int lane = threadIdx.x % 32, warps_first = work.n * Tiling::kN + Tiling::warp_column();
  Line<float> own[kEach], lines[sm80::kRun];
  CUTE_UNROLL
  for (int i = 0; i < kEach; ++i) {
    own[i] = Line<float>::of(p.affine, first + min(warps_first + kEach * lane + i, p.channels - 1));
  }
  CUTE_UNROLL
  for (int i = 0; i < sm80::kRun; ++i) {
    int holder = (within - warps_first + i) / kEach;
    lines[i] = {__shfl_sync(~0u, own[i % kEach].scale, holder),
                __shfl_sync(~0u, own[i % kEach].offset, holder)};
  }

  auto offset = [&](int pixel) { return int64_t{pixel} * p.pitch + first + within; };
  auto fetch = [&](int row) {
    int pixel = pixel_of(p, work.batch[0], work.m * Tiling::kM + row);
    auto* residual = reinterpret_cast<const Element*>(p.residual);
    return Fetched{pixel, Run::load(residual + offset(pixel), residual && pixel >= 0 ? count : 0)};
  };
  sm80::Runs<Tiling>::visit(sums, fetch, [&](int, const auto& run, const Fetched& fetched) {
    float values[sm80::kRun];
    CUTE_UNROLL
    for (int i = 0; i < sm80::kRun; ++i) values[i] = lines[i](run[i]) + fetched.residual[i];
    sm80::activate(p.activation, values);
    Run::round(values).store(reinterpret_cast<Element*>(p.out) + offset(fetched.pixel),
                             fetched.pixel >= 0 ? count : 0);
  });
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMostBlocks)
    forward_kernel(const __grid_constant__ MmaForwardParams p) {
  sm90::Work work = sm90::TileScheduler(p.order, {1, 1}, {}).work();
  typename Tiling::Accumulator sums = {};
  GatheringLoader<Tiling> loader(p, work);
  sm80::multiply<Tiling>(loader, loader.depth(), sums);
  if (!p.partial_sums) return finish_tile<Tiling>(p, work, sums);

  int row = work.m * Tiling::kM, column = work.n * Tiling::kN, rows = p.image.positions.count;
  int64_t line = int64_t{work.split} * rows + row;
  float* tile = p.partial_sums + line * p.pitch + work.batch[1] * p.channels + column;
  sm80::Runs<Tiling>::store(sums, tile, p.pitch, rows - row, p.channels - column);
}

template <class Tiling>
const Kernel& mma_kernel() {
  static const MmaForward kernel(dtype_of<typename Tiling::Element>(), Tiling::shape(),
                                 forward_kernel<Tiling>);
  return kernel;
}

}  // namespace cudakern::conv
