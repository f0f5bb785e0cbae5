// The step between a backward pass's GEMMs. With D the upstream gradient times the mask:
//
//   hidden = activation(gate) * value      value_grad = D activation(gate)
//                                          gate_grad = D value activation'(gate)
//
// Any tensor may be absent, and a result may overwrite an input. With no gate, it only copies D.
#pragma once

#include "pairwise/bands.hpp"

namespace cudakern::pairwise_grad {

using namespace pairwise;

struct HiddenParams {
  /// One split's sums over its pairs, each as wide as the padded width.
  enum Sum { kOfValue, kOfGate, kSumCount };

  int width;
  ChannelView upstream, value_grad;
  PairTensor mask;
  ChannelView gate, value, gate_grad, hidden;
  Activation activation;
  Band band;
  int splits;
  Address sums;  // (band, split, Sum, channel), or absent

  void bind(const Call& call) {
    bind_all(call, upstream, value_grad, mask, gate, value, gate_grad, hidden, sums);
  }
};

const Entry& hidden_entry(DType dtype);

}  // namespace cudakern::pairwise_grad
