// Adds up the partial sums of a convolution that was split along K, always in the same order, and
// then runs its epilogue.
#pragma once

#include "conv/params.hpp"

namespace cudakern::conv {

struct SplitSum {
  DType dtype;
  int splits, tile_m, tile_n;

  /// `params` are those that the convolution had.
  void enqueue(const ChannelEpilogueParams& params, const Call& call) const;
};

}  // namespace cudakern::conv
