// The layout of a stage's sums: see gradient.hpp.
#pragma once

#include "pairwise/sums.hpp"
#include "trimul_grad/gradient.hpp"

namespace cudakern::trimul_grad {

int64_t sums_size(const Gradient& g);

/// `layers` are a's and b's values and then their gates, or p_out and g_out.
Step finish_sums(const Gradient& g, const PartialGrads& norm,
                 const std::vector<PartialGrads>& layers);

}  // namespace cudakern::trimul_grad
