// The pairwise_grad family: the gradients of an op that begins with a norm and some linear layers.
//
//   "op"   of                first layers        between           last layer
//   0      pair_bias         one
//   1      the transition    gate?, up           the activation    down
//   2      self-attention    q, k, v, gate, b    the attention     out
//
// Its tensors are x, of at most four dimensions; the mask; a weight and a bias for the norm, for
// each of five first layers, and for the last; dy, with its channels last; a dropout mask of its
// shape; o, which is the attention's result if the forward pass saved it; and the attention's bias,
// if that takes the place of b. The results are sums?, that bias's gradient?, and dx.
//
// `sums` has the gradients of the norm and of each layer that is given: its weight's, and then its
// bias's. It is fp32, or fp64 if x is. The other options are those of the op's own family.
#pragma once

#include "core/activation.hpp"
#include "pairwise/sums.hpp"

namespace cudakern::pairwise_grad {

using namespace pairwise;

enum class Op { pair_bias, transition, self_attention };

constexpr int kMaxFirstLayers = 5;
enum Slot {
  kX,
  kMask,
  kNorm,
  kFirst = kNorm + 2,
  kLast = kFirst + 2 * kMaxFirstLayers,
  kDy = kLast + 2,
  kDropout,
  kValues,
  kBias,
  kSums,
  kBiasGrad,
  kDx
};

struct Gradient : Numerics {
  Op op;
  PairModes modes;
  int heads;
  std::optional<Operand> bias, bias_grad;  // if it is given
  PairTensor x, mask, dy, dropout, values, dx;
  Layer norm;
  std::vector<Linear> first;
  Linear last;  // it has no rows if there is none
  Activation activation;
  bool residual, transposes_bias, trains;

  /// Of the first layers side by side, each with its padding.
  int64_t first_channels() const;
};

/// Throws std::invalid_argument if the tensors do not make one.
Gradient analyse(const Problem& problem);

Traits traits(const Problem& problem);

/// By the run-time argument of every variant:
///   bands   their number; 0 is the fewest that keep the workspace small. Attention takes one
Bands bands_for(const Gradient& g, const Device& device, const Arguments& arguments,
                const Delegate& delegate);

/// Adds up the partial gradients into `sums`.
Step finish_sums(const Gradient& g, const PartialGrads& norm,
                 const std::vector<PartialGrads>& first, const PartialGrads& last);

/// pair_bias's gradients in one pass on the CUDA cores, and so in any precision but fp64.
const Kernel& simt_kernel();

/// The catch-all, which runs on the matmul family's GEMMs.
const Kernel& composed_kernel();

}  // namespace cudakern::pairwise_grad
