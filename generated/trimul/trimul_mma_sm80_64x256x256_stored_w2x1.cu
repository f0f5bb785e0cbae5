// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_mma_sm80_bf16_64x256x256_stored_w2x1 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/256, /*stores gates=*/true,
                               /*warpgroups=*/2, /*panel bytes=*/84736>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/256, /*streamed=*/false,
                             /*warpgroups=*/1, /*panel bytes=*/68352>;
};

const Kernel& trimul_mma_sm80_bf16_64x256x256_stored_w2x1_kernel() {
  return stages_kernel<trimul_mma_sm80_bf16_64x256x256_stored_w2x1, /*C=*/256,
                      /*shared bytes=*/101376>();
}

struct trimul_mma_sm80_f16_64x256x256_stored_w2x1 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/256, /*stores gates=*/true,
                               /*warpgroups=*/2, /*panel bytes=*/84736>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/256, /*streamed=*/false,
                             /*warpgroups=*/1, /*panel bytes=*/101120>;
};

const Kernel& trimul_mma_sm80_f16_64x256x256_stored_w2x1_kernel() {
  return stages_kernel<trimul_mma_sm80_f16_64x256x256_stored_w2x1, /*C=*/256,
                      /*shared bytes=*/101376>();
}

}  // namespace cudakern::trimul
