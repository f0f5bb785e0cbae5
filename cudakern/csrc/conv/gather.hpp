// How the portable kernels find a convolution's pixels. Along each axis, a position of the filter
// and one of its taps add up to a pixel, which may lie in the padding.
//
// So each has a `Site`, and the sum of two says where the pixel is and whether it is inside. One
// word holds the coordinates of all three axes, each under a guard bit. Adding the distance to a
// bound leaves that bit set if the coordinate is on the right side, so the test takes 3
// instructions.
#pragma once

#include "conv/lowering.hpp"
#include "conv/phases.hpp"
#include "sm80/shape.hpp"

namespace cudakern::conv {

/// Offsets count vectors of 16 bytes, modulo 2^32.
struct Site {
  uint32_t image, coordinates, filter;

  CUTLASS_HOST_DEVICE Site plus(int count, const Site& step) const {
    return {image + count * step.image, coordinates + count * step.coordinates,
            filter + count * step.filter};
  }
};

/// Numbered sites, which are linear in the four digits of their number.
struct Lattice {
  Raster digits;
  Site origin, steps[kAxes + 1];
  int count;

  CUTLASS_HOST_DEVICE Site site(const Point& point) const {
    Site found = origin.plus(point.item, steps[kAxes]);
    for (int i = 0; i < kAxes; ++i) found = found.plus(point.at[i], steps[i]);
    return found;
  }
};

/// Kernels take this by value.
struct Gather {
  const uint4* data;
  Lattice positions;
  Site group;  // from one to the next
  uint32_t lows, highs, guards;
  int group_bytes;  // of a pixel

  CUTLASS_HOST_DEVICE bool is_inside(uint32_t coordinates) const {
    return ((coordinates + lows) & (highs - coordinates) & guards) == guards;
  }
};

/// The host's half of a Gather.
class Gatherer {
 public:
  /// Throws Refusal.
  Gatherer(const Convolution& convolution, const Lowering& lowered);

  Gather at(const void* image) const;
  int64_t phases() const;
  /// A phase's number along each axis.
  Point locate(int phase) const;
  /// A site for each vector of a group's channels in each of a phase's taps. The steps are the
  /// filter's.
  Lattice taps(int phase, uint32_t tap_step, uint32_t vector_step) const;

 private:
  AxisPhases axes_[kAxes];
  Site pixel_steps_[kAxes];
  int taps_[kAxes];
  Gather gather_{};
};

/// The values of the argument "fold" that may pay: see conv/lowering.hpp.
std::vector<Arguments> gathered_folds(const Convolution& convolution, int element_bytes);

}  // namespace cudakern::conv
