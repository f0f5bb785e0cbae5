// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_bf16_64x64x64_fused_w4x4 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/64, /*stores gates=*/false,
                               /*warpgroups=*/4, /*panel bytes=*/35328>;
  using Output = OutputStage<Math, /*held C=*/64, /*H=*/64, /*streamed=*/false,
                             /*warpgroups=*/4, /*panel bytes=*/18432>;
};

const Kernel& trimul_wgmma_sm90_bf16_64x64x64_fused_w4x4_kernel() {
  return stages_kernel<trimul_wgmma_sm90_bf16_64x64x64_fused_w4x4, /*C=*/64,
                      /*shared bytes=*/68608>();
}

struct trimul_wgmma_sm90_f16_64x64x64_fused_w4x4 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/64, /*stores gates=*/false,
                               /*warpgroups=*/4, /*panel bytes=*/35328>;
  using Output = OutputStage<Math, /*held C=*/64, /*H=*/64, /*streamed=*/false,
                             /*warpgroups=*/4, /*panel bytes=*/18944>;
};

const Kernel& trimul_wgmma_sm90_f16_64x64x64_fused_w4x4_kernel() {
  return stages_kernel<trimul_wgmma_sm90_f16_64x64x64_fused_w4x4, /*C=*/64,
                      /*shared bytes=*/68608>();
}

}  // namespace cudakern::trimul
