// The trimul_grad family's view of a problem: the gradients of one stage of a trimul.
//
// Its options and first tensors are those of the stage in trimul/update.hpp. The others are:
//
//   stage     inputs                    results
//   project   earlier dx, da, db        dmask?, sums?, dx    dx is the earlier one plus its share
//   emit      dy, t, none               dt, sums?, dx
//
// dmask is dense [B, R, N]. `sums` has the gradients of the stage's parameters, each layer's weight
// and then its bias: of norm_in, p_in and g_in; or of norm_in, norm_out, p_out and g_out. Both are
// fp32, or fp64 if x is.
#pragma once

#include "trimul/pipeline.hpp"

namespace cudakern::trimul_grad {

using namespace trimul;

constexpr int kUpstream = 18, kPlanes = 19, kByProduct = 21, kSums = 22, kXGrad = 23;

/// The two projections of a side, which is sigmoid(gate) * value: a, b, or emit's output.
enum Half { kValue, kGate };

/// `out` is dx.
struct Gradient : Update {
  Pixels upstream;  // dy, or the earlier dx
  Pixels mask_grad;
  bool trains;
};

/// Throws std::invalid_argument if the tensors do not make one.
Gradient analyse(const Problem& problem);

/// Throws Refusal unless the problem is of the kind that the Hopper variants take.
void check_wgmma(const Gradient& g, int most_width);

Traits traits(const Problem& problem);

}  // namespace cudakern::trimul_grad
