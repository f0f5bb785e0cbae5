// Planning for the tensor-core variants, which pack the weights and then run the three stages.
//
// Their run-time arguments, in addition to those in pipeline.hpp:
//   project_parts   the number of blocks that divide the project stage's weights; 0 is the fewest
//                   that fit. More parts read the pairs more often, but start a small call sooner.
//   emit_parts      the same for the output stage.
//   cached          1 marks x, t and out as evict-first in L2, and as much of a and b as would not
//                   fit anyway. 2, for small calls, also launches the contraction early, and has it
//                   read a and b as evict-first. The portable variants take only 0.
#pragma once

#include "pairwise/stage.hpp"
#include "trimul/pipeline.hpp"

namespace cudakern::trimul {

class ResidentPipeline : public Pipeline {
 public:
  struct Shape : OperandFormat {
    int c, h;  // the largest that it takes
    bool streams_x, streams_t, recomputes_gate;
    StageKernel project, output;
    const Entry* split;  // the contraction, if there are two terms
  };

  explicit ResidentPipeline(const Shape& shape) : shape_(shape) {}

  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;

 private:
  bool is_always_outgoing() const override { return shape_.is_scaled(); }
  std::vector<Arguments> own_candidates(const Update& update, const Device& device) const override;
  std::unique_ptr<Stages> stages(const Update& update, const Device& device,
                                 ArgumentReader& arguments,
                                 WorkspaceLayout& workspace) const override;

  Shape shape_;
};

}  // namespace cudakern::trimul
