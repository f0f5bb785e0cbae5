// Reduces the partial gradients of a stage's parameters, in a fixed order.
#pragma once

#include "pairwise/bands.hpp"
#include "pairwise/panel.hpp"
#include "trimul_grad/gradient.hpp"

namespace cudakern::trimul_grad {

/// A projection's partial gradients, with rows and columns at the positions of channel_at(). A
/// norm's are two rows, for its gains and its shifts, with no biases.
struct PartialGrads {
  PartialSums matrices, biases;
  int pitch;  // a multiple of 4
  int row_run = kNaturalRun, depth_run = kNaturalRun;
};

int64_t sums_size(const Gradient& g);

/// `layers` are a's and b's values and then their gates, or p_out and g_out.
Step finish_sums(const Gradient& g, const PartialGrads& norm,
                 const std::vector<PartialGrads>& layers);

}  // namespace cudakern::trimul_grad
