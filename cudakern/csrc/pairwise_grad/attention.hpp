// The parts of an attention layer's backward pass that other families compute. They take one band.
#pragma once

#include "pairwise_grad/gradient.hpp"

namespace cudakern::pairwise_grad {

/// An attention layer's first layers.
enum FirstLayer { kQ, kK, kV, kGate, kHeads };

class AttentionParts {
 public:
  /// `inputs` begins with q, k and v, side by side.
  AttentionParts(const Gradient& gradient, Bands& bands, const ChannelView& inputs);

  /// Computes q, k, v and the bias from x, as the forward pass did.
  void project(const Problem& problem);
  /// Or takes the bias from `inputs`, which then has all the first layers' results.
  void take_bias();

  // These two write only real pairs and channels of o, dq, dk and dv.

  /// Gives `o` as a pair tensor.
  PairTensor attend(const ChannelView& o);
  /// `grads` has the first layers' gradients, side by side.
  void differentiate(const ChannelView& o_grad, const ChannelView& grads);

 private:
  void add_part(const char* op, const Operands& rest);
  ChannelView of_heads(const ChannelView& matrix) const;
  ChannelView reserve_planes();
  PairTensor as_pairs(const ChannelView& matrix) const;
  Operand operand(const PairTensor& pairs) const;
  Operand by_head(const ChannelView& matrix) const;
  Operand as_bias(const std::optional<Operand>& given, const ChannelView& planes) const;

  const Gradient& g_;
  Bands& bands_;
  int h_;
  ChannelView inputs_, bias_{};
};

}  // namespace cudakern::pairwise_grad
