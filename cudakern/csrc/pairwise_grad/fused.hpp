// Planning for the tensor-core variants, which run fused.cuh around the matmul family's products
// for the weights. The attention layer takes one launch before the attention's own gradient, and
// one after it. They have the composed variant's run-time argument.
#pragma once

#include "core/composite.hpp"
#include "pairwise/backward.hpp"
#include "pairwise_grad/gradient.hpp"

namespace cudakern::pairwise_grad {

/// What lies between the first layers and the last.
enum class Form {
  gated,    // silu(gate) * up
  clamped,  // relu or relu6 of up, which has the gate's place
  values    // sigmoid(gate) * o
};

/// `lead` is the last layer, transposed.
struct FusedParams : BackwardParams {
  Form form;
  Activation activation;
  PairTensor values;
  ChannelView gate_grads, value_grads;
  LayerInput masked_dy, hidden;
  ChannelView cleared;  // gets zeros where a pair is padding

  void bind(const Call& call) {
    BackwardParams::bind(call);
    bind_all(call, values, masked_dy, gate_grads, value_grads, hidden, cleared);
  }
};

class FusedGradient : public Composite {
 public:
  FusedGradient(const BackwardFormat& format, const StageKernel& kernel)
      : format_(format), kernel_(kernel) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override;

 private:
  Gradient accepted(const Problem& problem) const;

  BackwardFormat format_;
  StageKernel kernel_;
};

}  // namespace cudakern::pairwise_grad
