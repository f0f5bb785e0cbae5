// Planning for the held variants, which run a branch's backward pass in one launch on Hopper.
//
// A branch is sigmoid(gate) * value, with the norms before both: a, b, or the output. The project
// stage's gradient is thus two launches. The first adds a's term to dz. The second adds b's, and
// goes back through norm_in. The variants have no run-time arguments.
#pragma once

#include "core/driver.hpp"
#include "trimul/params.hpp"
#include "trimul_grad/gradient.hpp"

namespace cudakern::trimul_grad {

struct BranchParams {
  CUtensorMap planes_map, dt_map;  // (pair, channel, item); the planes are da, db or t
  Grid grid;
  PairTensor x, t, mask, dy, dropout, prior_grad, residual, out,
      mask_grad;  // those that are absent have no width
  bool is_last;   // of the project stage's two branches
  bool is_biased;
  float eps, t_eps;
  Panel panels[2];  // for each Projection
  // These are all absent if no parameter needs a gradient.
  Address products, biases;  // (block, Projection, row, column) and (block, Projection, row)
  Address norm_sums;         // in NormGrad's layout; also absent for a's branch
};

class Held : public Kernel {
 public:
  static constexpr int kThreads = 256;

  /// The kernels of the project stage and of the output stage, each for an x of bf16 and of fp32.
  using Entries = const Entry* [2][2];

  /// `width` is the most that C and H may be.
  Held(int width, const Entries& entries) : width_(width), entries_(entries) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  void check(const Gradient& g) const;

  int width_;
  const Entries& entries_;
};

}  // namespace cudakern::trimul_grad
