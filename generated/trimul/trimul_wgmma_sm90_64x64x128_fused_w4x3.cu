// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_bf16_64x64x128_fused_w4x3 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/64, /*stores gates=*/false,
                               /*warpgroups=*/4, /*panel bytes=*/70144>;
  using Output = OutputStage<Math, /*held C=*/64, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/35840>;
};

const Kernel& trimul_wgmma_sm90_bf16_64x64x128_fused_w4x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_bf16_64x64x128_fused_w4x3, /*C=*/64,
                      /*shared bytes=*/103424>();
}

struct trimul_wgmma_sm90_f16_64x64x128_fused_w4x3 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/64, /*stores gates=*/false,
                               /*warpgroups=*/4, /*panel bytes=*/70144>;
  using Output = OutputStage<Math, /*held C=*/64, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/36864>;
};

const Kernel& trimul_wgmma_sm90_f16_64x64x128_fused_w4x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_f16_64x64x128_fused_w4x3, /*C=*/64,
                      /*shared bytes=*/103424>();
}

}  // namespace cudakern::trimul
