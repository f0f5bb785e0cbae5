// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_mma_sm80_bf16_64x64x64_fused_w3x3 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/64, /*stores gates=*/false,
                               /*warpgroups=*/3, /*panel bytes=*/35328>;
  using Output = OutputStage<Math, /*held C=*/64, /*H=*/64, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/18432>;
};

const Kernel& trimul_mma_sm80_bf16_64x64x64_fused_w3x3_kernel() {
  return stages_kernel<trimul_mma_sm80_bf16_64x64x64_fused_w3x3, /*C=*/64,
                      /*shared bytes=*/60416>();
}

struct trimul_mma_sm80_f16_64x64x64_fused_w3x3 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/64, /*stores gates=*/false,
                               /*warpgroups=*/3, /*panel bytes=*/35328>;
  using Output = OutputStage<Math, /*held C=*/64, /*H=*/64, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/18944>;
};

const Kernel& trimul_mma_sm80_f16_64x64x64_fused_w3x3_kernel() {
  return stages_kernel<trimul_mma_sm80_f16_64x64x64_fused_w3x3, /*C=*/64,
                      /*shared bytes=*/60416>();
}

}  // namespace cudakern::trimul
