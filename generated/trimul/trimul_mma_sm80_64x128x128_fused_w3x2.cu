// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_mma_sm80_f16_64x128x128_fused_w3x2 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/128, /*stores gates=*/false,
                               /*warpgroups=*/3, /*panel bytes=*/76544>;
  using Output = OutputStage<Math, /*held C=*/128, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/2, /*panel bytes=*/70656>;
};

const Kernel& trimul_mma_sm80_f16_64x128x128_fused_w3x2_kernel() {
  return stages_kernel<trimul_mma_sm80_f16_64x128x128_fused_w3x2, /*C=*/128,
                      /*shared bytes=*/101376>();
}

}  // namespace cudakern::trimul
