// Reduces the partial gradients of a norm and some layers, in a fixed order.
#pragma once

#include "pairwise/bands.hpp"
#include "pairwise/panel.hpp"

namespace cudakern::pairwise {

/// A projection's partial gradients, with rows and columns at the positions of channel_at(). A
/// norm's are two rows, for its gains and its shifts, with no biases.
struct PartialGrads {
  PartialSums matrices, biases;
  int pitch;  // a multiple of 4
  int row_run = kNaturalRun, depth_run = kNaturalRun;
  int bias_pitch = 1;
};

/// Adds a step that gives the partial sums over the pairs of a band's fp32 matrix.
PartialSums add_column_sums(Bands& bands, const ChannelView& matrix);

/// The totals follow each other from `first` on, in fp32 or fp64.
class Totals {
 public:
  struct Total {
    PartialGrads from;
    int rows, depth;
    Address matrix, biases;
  };

  struct Params {
    Total totals[7];
    int count;
  };

  Totals(Address first, DType dtype, const PartialGrads& norm, int width);

  /// The next layers, which have one shape. Their weights come before their biases.
  void add(const std::vector<PartialGrads>& layers, int rows, int depth);

  Step step() const;

 private:
  Address take(int64_t count);

  Address next_;
  DType dtype_;
  Params params_{};
};

}  // namespace cudakern::pairwise
