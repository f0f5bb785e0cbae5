// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_mma_sm80_bf16_64x128x128_stored_w3x3 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/128, /*stores gates=*/true,
                               /*warpgroups=*/3, /*panel bytes=*/76544>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/34816>;
};

const Kernel& trimul_mma_sm80_bf16_64x128x128_stored_w3x3_kernel() {
  return stages_kernel<trimul_mma_sm80_bf16_64x128x128_stored_w3x3, /*C=*/128,
                      /*shared bytes=*/101376>();
}

struct trimul_mma_sm80_f16_64x128x128_stored_w3x3 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/128, /*stores gates=*/true,
                               /*warpgroups=*/3, /*panel bytes=*/76544>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/128, /*streamed=*/false,
                             /*warpgroups=*/3, /*panel bytes=*/35840>;
};

const Kernel& trimul_mma_sm80_f16_64x128x128_stored_w3x3_kernel() {
  return stages_kernel<trimul_mma_sm80_f16_64x128x128_stored_w3x3, /*C=*/128,
                      /*shared bytes=*/101376>();
}

}  // namespace cudakern::trimul
