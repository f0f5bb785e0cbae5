// From the sums that a stage collects to the gradients of its parameters, in a fixed order.
//
// A stage works with a norm folded into the projections after it: W' = W gamma and b' = b + W beta,
// on rows u of zero mean and unit variance. It collects S = grad' u and s, the sum of grad. Then
//
//   dW = S gamma + s beta'        dgamma = the column sums of W * S, element by element
//   db = s                        dbeta  = W' s
//
// so no pass over the pixels is spent on a norm's parameters.
#pragma once

#include "trimul/bands.hpp"
#include "trimul/panel.hpp"
#include "trimul_grad/gradient.hpp"

namespace cudakern::trimul_grad {

/// S and s of one projection, with rows and columns at the positions of channel_at().
struct Collected {
  Parts products, biases;
  int pitch;  // a multiple of 4
  int row_run = kNaturalRun, depth_run = kNaturalRun;
  float scale = 1;  // which both are yet to take
};

int64_t sums_size(const Gradient& g);

/// `layers` are a's and b's values and then their gates, or p_out and g_out. A hidden gate keeps
/// norm_out from being folded, so the stage collects its `gains` and `shifts` too.
Step finish_sums(const Gradient& g, const std::vector<Collected>& layers,
                 WorkspaceLayout& workspace, Parts gains = {}, Parts shifts = {});

}  // namespace cudakern::trimul_grad
