// Planning for the sliced variant, which is for Hopper at widths where a block cannot hold a whole
// branch's weights.
//
// It is the composed variant with three of its steps in one launch (slice.cuh): the projections,
// the gating's gradient, and the parameters' gradients. It has the same run-time argument.
#pragma once

#include <cuda.h>

#include "trimul_grad/composed.hpp"

namespace cudakern::trimul_grad {

/// The most that C and H may be.
constexpr int kSliceDepth = 256;
constexpr int kSliceChannels = 64;

struct SliceParams {
  // For each Projection.
  CUtensorMap rows_maps[2];     // (channel, pair)
  CUtensorMap weights_maps[2];  // (channel, row, branch)
  CUtensorMap grads_maps[2];    // (row, pair, branch)
  CUtensorMap planes_maps[2];   // da and db, as (pair, channel, item)
  Matrix biases[2];             // of each projection, one branch after the other

  Band band;
  int width, branch_slices, slices, splits;
  PairTensor mask, dy, dropout;
  Address mask_terms;  // as in GateGradParams
  // (split, Projection, slice, row, column) and (split, warp, Projection, slice, row); or absent.
  // Both are summed over the bands.
  Address products, bias_sums;
};

class Sliced : public Composite {
 public:
  static constexpr int kThreads = 256;

  /// `output_f32` takes a dy of fp32.
  Sliced(const Entry& project, const Entry& output, const Entry& output_f32)
      : project_(project), output_(output), output_f32_(output_f32) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override;

 private:
  const Entry &project_, &output_, &output_f32_;
};

}  // namespace cudakern::trimul_grad
