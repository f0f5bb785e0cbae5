// Builds a tensor-core variant from its project and output stages.
#pragma once

#include "pairwise/stage.cuh"
#include "trimul/output_stage.cuh"
#include "trimul/project_stage.cuh"
#include "trimul/stages.hpp"

namespace cudakern::trimul {

/// kWidth is the most channels of x that the variant takes.
template <class Variant, int kWidth, int kSharedBytes>
const Kernel& stages_kernel(const Entry* split = nullptr) {
  using Project = typename Variant::Project;
  using Output = typename Variant::Output;
  using Math = typename Project::Math;
  static_assert(cute::max(sizeof(typename Project::SharedStorage),
                          sizeof(typename Output::SharedStorage)) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernels");
  static const ResidentPipeline kernel(
      {format_of<Math>(), kWidth, Output::kHidden, Project::kWidth == 0, Output::kIsStreamed,
       Output::kWidth > 0, stage_of<Variant, Project>(), stage_of<Variant, Output>(), split});
  return kernel;
}

}  // namespace cudakern::trimul
