// Generated from templates/trimul/stages.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul/stages.cuh"
#include "trimul/split.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_f16x2_64x768x768_streamed_w4x3 {
  using Math = Truncating<Arithmetic<Sm90, f16, /*terms=*/2>>;
  using Project = ProjectStage<Math, /*held C=*/0, /*stores gates=*/true,
                               /*warpgroups=*/4, /*panel bytes=*/199424>;
  using Output = OutputStage<Math, /*held C=*/0, /*H=*/768, /*streamed=*/true,
                             /*warpgroups=*/3, /*panel bytes=*/232192>;
};

const Kernel& trimul_wgmma_sm90_f16x2_64x768x768_streamed_w4x3_kernel() {
  return stages_kernel<trimul_wgmma_sm90_f16x2_64x768x768_streamed_w4x3, /*C=*/768,
                      /*shared bytes=*/232448>(Split::entry());
}

}  // namespace cudakern::trimul
