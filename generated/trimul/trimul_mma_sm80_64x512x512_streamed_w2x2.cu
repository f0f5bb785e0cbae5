// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "trimul/stages.cuh"

namespace cudakern::trimul {

struct trimul_mma_sm80_bf16_64x512x512_streamed_w2x2 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/0, /*stores gates=*/true,
                               /*warpgroups=*/2, /*panel bytes=*/84736>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/512, /*streamed=*/true,
                             /*warpgroups=*/2, /*panel bytes=*/101120>;
};

const Kernel& trimul_mma_sm80_bf16_64x512x512_streamed_w2x2_kernel() {
  return stages_kernel<trimul_mma_sm80_bf16_64x512x512_streamed_w2x2, /*C=*/512,
                      /*shared bytes=*/101376>();
}

struct trimul_mma_sm80_f16_64x512x512_streamed_w2x2 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Project = ProjectStage<Math, /*held C=*/0, /*stores gates=*/true,
                               /*warpgroups=*/2, /*panel bytes=*/84736>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/512, /*streamed=*/true,
                             /*warpgroups=*/2, /*panel bytes=*/101120>;
};

const Kernel& trimul_mma_sm80_f16_64x512x512_streamed_w2x2_kernel() {
  return stages_kernel<trimul_mma_sm80_f16_64x512x512_streamed_w2x2, /*C=*/512,
                      /*shared bytes=*/101376>();
}

}  // namespace cudakern::trimul
