// Planning for the tensor-core variants, which pack the weights and then run resident.cuh.
//
// Their run-time argument:
//   parts   the number of blocks that divide the weights; 0 is the fewest that fit
#pragma once

#include "pairwise/stage.hpp"
#include "projection/projection.hpp"

namespace cudakern::projection {

struct Params {
  Partition partition;
  PairTensor x;
  float eps;
  Panel panel;
  int first_steps[kMaxLayers];  // of each layer; past the last layer, the number of steps
  PairTensor outputs[kMaxLayers];
};

class ResidentProjection : public Kernel {
 public:
  struct Shape : OperandFormat {
    int c;  // the largest that it takes
    bool is_streamed;
    StageKernel stage;
  };

  explicit ResidentProjection(const Shape& shape) : shape_(shape) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Shape shape_;
};

}  // namespace cudakern::projection
