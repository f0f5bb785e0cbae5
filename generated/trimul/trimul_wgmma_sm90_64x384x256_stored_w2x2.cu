// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_bf16_64x384x256_stored_w2x2 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/384, /*stores gates=*/true,
                               /*warpgroups=*/2, /*panel bytes=*/215808>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/256, /*streamed=*/false,
                             /*warpgroups=*/2, /*panel bytes=*/166656>;
};

const Kernel& trimul_wgmma_sm90_bf16_64x384x256_stored_w2x2_kernel() {
  return stages_kernel<trimul_wgmma_sm90_bf16_64x384x256_stored_w2x2, /*C=*/384,
                      /*shared bytes=*/232448>();
}

struct trimul_wgmma_sm90_f16_64x384x256_stored_w2x2 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/384, /*stores gates=*/true,
                               /*warpgroups=*/2, /*panel bytes=*/215808>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/256, /*streamed=*/false,
                             /*warpgroups=*/2, /*panel bytes=*/203776>;
};

const Kernel& trimul_wgmma_sm90_f16_64x384x256_stored_w2x2_kernel() {
  return stages_kernel<trimul_wgmma_sm90_f16_64x384x256_stored_w2x2, /*C=*/384,
                      /*shared bytes=*/232448>();
}

}  // namespace cudakern::trimul
