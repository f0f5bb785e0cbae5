// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_bf16_64x256x128_stored_w3x3 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/256, /*stores gates=*/true,
                               /*warpgroups=*/3, /*panel bytes=*/207616>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/68608>;
};

const Kernel& trimul_wgmma_sm90_bf16_64x256x128_stored_w3x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_bf16_64x256x128_stored_w3x3, /*C=*/256,
                      /*shared bytes=*/232448>();
}

struct trimul_wgmma_sm90_f16_64x256x128_stored_w3x3 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/256, /*stores gates=*/true,
                               /*warpgroups=*/3, /*panel bytes=*/207616>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/69632>;
};

const Kernel& trimul_wgmma_sm90_f16_64x256x128_stored_w3x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_f16_64x256x128_stored_w3x3, /*C=*/256,
                      /*shared bytes=*/232448>();
}

}  // namespace cudakern::trimul
