// The pairs that a launch covers, and the steps of a plan.
#pragma once

#include "pairwise/tensors.hpp"

namespace cudakern::pairwise {

/// A rectangle of every item's pairs, and the planes that hold it.
struct Window {
  int64_t items, first_row, first_column, rows, columns;
  int64_t pitch;
  int64_t row_step = 1;  // the planes' rows are padded to a multiple of this

  int64_t plane() const { return round_up(round_up(rows, row_step) * pitch, kTilePairs); }
  int64_t tiles() const { return items * plane() / kTilePairs; }
  Grid grid() const;
  PairTensor crop(PairTensor pairs) const;
  /// The window's planes at `first`, viewed as a pair tensor.
  PairTensor planes(Address first, DType dtype, int channels) const;
  /// Throws Refusal if it is empty, or would overflow the kernels' 32-bit indices.
  void check() const;
};

using Step = std::function<void(const Call&)>;

Step in_order(std::vector<Step> steps);

}  // namespace cudakern::pairwise
