// Planning for the streamed variants, which run a stage's backward pass in one launch
// (streamed.cuh) and leave the weights' gradients to the matmul family. They have the composed
// variant's run-time argument.
#pragma once

#include "pairwise/backward.hpp"
#include "trimul_grad/gradient.hpp"

namespace cudakern::trimul_grad {

/// A chunk is one step of `first`: 32 channels of a or b.
struct ProjectGradParams : BackwardParams {
  PairTensor planes[2], mask_grad;
  ChannelView grads[2][2];  // for each branch and Projection

  void bind(const Call& call) {
    BackwardParams::bind(call), mask_grad.bind(call);
    for (int i : {0, 1}) bind_all(call, planes[i], grads[i][kValue], grads[i][kGate]);
  }
};

/// `lead` is g_out and `first` is p_out. The back products are by Projection, and `out` is dz.
struct OutputGradParams : BackwardParams {
  PairTensor t, dt;
  float t_eps;
  NormedInput normed_t;
  ChannelView grads[2];

  void bind(const Call& call) {
    BackwardParams::bind(call);
    bind_all(call, t, dt, normed_t, grads[kValue], grads[kGate]);
  }
};

/// The run in which a thread has the channels of planes.
constexpr int planes_run(bool is_fp32) { return is_fp32 ? 4 : 8; }

class Streamed : public Composite {
 public:
  Streamed(const BackwardFormat& format, const StageKernel& project, const StageKernel& output)
      : format_(format), project_(project), output_(output) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override;

 private:
  Gradient accepted(const Problem& problem) const;
  Step project(const Gradient& g, const Device& device, Bands& bands) const;
  Step output(const Gradient& g, const Device& device, Bands& bands) const;

  BackwardFormat format_;
  StageKernel project_, output_;
};

}  // namespace cudakern::trimul_grad
