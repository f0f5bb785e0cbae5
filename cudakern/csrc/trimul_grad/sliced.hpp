// Planning for the Hopper variant whose widths are too great for a block to hold a whole side.
//
// It is the composed variant with three of its steps in one launch (slice.cuh): the projections,
// the gates' gradients, and the sums for the parameters. It has the same run-time argument.
#pragma once

#include <cuda.h>

#include "trimul_grad/composed.hpp"

namespace cudakern::trimul_grad {

/// The most that C and H may be.
constexpr int kSliceDepth = 256;
constexpr int kSliceChannels = 64;

struct SliceParams {
  // For each Half.
  CUtensorMap rows_maps[2];     // (channel, pixel)
  CUtensorMap weights_maps[2];  // (channel, row, side)
  CUtensorMap grads_maps[2];    // (row, pixel, side)
  CUtensorMap planes_maps[2];   // da and db, as (pixel, channel, item)
  Matrix biases[2];             // of each Half, one side after the other

  Band band;
  int width, side_slices, slices, sharers;
  Pixels mask, dy;
  Address mask_terms;  // as in GateGradParams
  // (sharer, Half, slice, row, column) and (sharer, warp, Half, slice, row); or absent. Each band
  // adds to what the one before left.
  Address products, bias_sums;
};

class Sliced : public Composite {
 public:
  static constexpr int kThreads = 256;

  /// `wide_emit` takes a dy of fp32.
  Sliced(const Entry& project, const Entry& emit, const Entry& wide_emit)
      : project_(project), emit_(emit), wide_emit_(wide_emit) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override;

 private:
  const Entry &project_, &emit_, &wide_emit_;
};

}  // namespace cudakern::trimul_grad
