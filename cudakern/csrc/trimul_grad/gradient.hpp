// The trimul_grad family's view of a problem: the gradients of one stage of a trimul.
//
// Its options and first tensors are those of the stage in trimul/update.hpp. The others are:
//
//   stage     inputs                     results
//   output    dy, t, dropout?, none      dt, sums?, dz
//   project   dz, da, db, residual?      dmask?, sums?, dx
//
// z is norm_in's result. The output stage gives its term of dz, in x's dtype. The project stage
// adds its own, takes the total back through the norm, and adds `residual`, which is dy if the
// result had x added.
//
// dmask is dense [B, R, N]. `sums` has the gradients of the stage's parameters, each layer's weight
// and then its bias: of norm_in, p_in and g_in; or of norm_out, p_out and g_out. Both are fp32, or
// fp64 if x is.
#pragma once

#include "trimul/pipeline.hpp"

namespace cudakern::trimul_grad {

using namespace trimul;

constexpr int kUpstream = 18, kPlanes = 19, kDropout = 20, kResidualGrad = 21, kAuxOutput = 22,
              kSums = 23, kXGrad = 24;

/// The two projections of a branch, which is sigmoid(gate) * value: a, b, or the output.
enum Projection { kValue, kGate };

/// `out` is dz or dx.
struct Gradient : Update {
  PairTensor upstream;  // dy or dz
  PairTensor residual_grad, mask_grad;
  bool needs_param_grads;
};

/// Throws std::invalid_argument if the tensors do not make one.
Gradient analyse(const Problem& problem);

/// Throws Refusal unless the problem is of the kind that the Hopper variants take.
void check_wgmma(const Gradient& g, int max_width);

/// Microseconds for either stage's gradient, if it takes `launches` and moves `tensors` 16-bit pair
/// tensors of `width` channels.
double estimate_gradient(const Gradient& g, const Device& device, double width, int tensors,
                         int launches);

Traits traits(const Problem& problem);

}  // namespace cudakern::trimul_grad
