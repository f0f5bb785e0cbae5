// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_bf16_64x768x128_stored_w4x3 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/0, /*stores gates=*/true,
                               /*warpgroups=*/4, /*panel bytes=*/199424>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/183040>;
};

const Kernel& trimul_wgmma_sm90_bf16_64x768x128_stored_w4x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_bf16_64x768x128_stored_w4x3, /*C=*/768,
                      /*shared bytes=*/232448>();
}

struct trimul_wgmma_sm90_f16_64x768x128_stored_w4x3 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/0, /*stores gates=*/true,
                               /*warpgroups=*/4, /*panel bytes=*/199424>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/204800>;
};

const Kernel& trimul_wgmma_sm90_f16_64x768x128_stored_w4x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_f16_64x768x128_stored_w4x3, /*C=*/768,
                      /*shared bytes=*/232448>();
}

}  // namespace cudakern::trimul
