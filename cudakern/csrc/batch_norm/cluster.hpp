// Planning for the variant that does a small tensor's sums and its result in one launch.
//
// Run-time arguments:
//   threads  256 or 512, in a block
//   lanes    a block's threads along the channels. Fewer make more clusters, with shorter lines
//   cluster  the blocks that share those channels, 1 to 8
#pragma once

#include "batch_norm/sweep.hpp"

namespace cudakern::batch_norm {

constexpr int kMaxClusterBlocks = 8;
constexpr int kMaxClusterLanes = 32;  // a block then has a thread for each of its channels

class ClusterKernel : public Kernel {
 public:
  using Planner = Launches (*)(const Norm&, const Sweep&);
  explicit ClusterKernel(Planner planner) : planner_(planner) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Planner planner_;
};

}  // namespace cudakern::batch_norm
