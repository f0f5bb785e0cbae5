// trimul_grad_composed: the catch-all. It runs the matmul family's GEMMs band by band, so it takes
// any GPU, width, stride and type. trimul/composed.hpp describes its run-time argument.
#pragma once

#include "trimul/composed.hpp"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {

const Kernel& composed_kernel();

/// The width of all of a band's matrices together.
int64_t band_channels(const Gradient& g);

/// The backward pass of the stage's own norm, from `upstream` to dt or dx. Returns the partial
/// gradients of the norm's parameters.
PartialGrads norm_backward(const Gradient& g, StageBands& bands, const NormResult& normed,
                           const ChannelView& upstream);

/// The output stage's dz, from the gradient of its gate. `scratch` is a matrix as wide as x.
void g_out_backward(const Gradient& g, StageBands& bands, const ChannelView& grad,
                    const StackedLayers& g_out, const ChannelView& scratch);

/// The terms of the mask's gradient, (branch, group, pair); absent if that is not wanted.
Address reserve_mask_terms(const Gradient& g, StageBands& bands);
void add_up_mask_terms(const Gradient& g, StageBands& bands, Address terms);

struct GateGradParams {
  /// One split's sums over its pairs, each as wide as the padded gating.
  enum Sum { kBias, kGateBias, kSumCount };

  Band band;
  int splits;
  Gating gating;
  ChannelView upstream, value_grad, gate_grad;
  Address sums;        // (band, split, Sum, channel), or absent
  Address mask_terms;  // (group, pair), or absent

  void bind(const Call& call) {
    bind_all(call, gating, upstream, value_grad, gate_grad, sums, mask_terms);
  }
};

struct MaskGradParams {
  Band band;
  Address terms;
  int groups;
  PairTensor out;

  void bind(const Call& call) { bind_all(call, terms, out); }
};

// The kernels, for a working type.
const Entry& gate_grad_entry(DType dtype);
const Entry& mask_grad_entry(DType dtype);

}  // namespace cudakern::trimul_grad
