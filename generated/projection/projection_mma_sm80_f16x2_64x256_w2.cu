// Generated from templates/projection/resident.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "projection/resident.cuh"

namespace cudakern::projection {

struct projection_mma_sm80_f16x2_64x256_w2 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/2>;
  using Stage = ProjectionStage<Math, /*C=*/256, /*warpgroups=*/2, /*panel bytes=*/101120>;
};

const Kernel& projection_mma_sm80_f16x2_64x256_w2_kernel() {
  return projection_kernel<projection_mma_sm80_f16x2_64x256_w2, /*shared bytes=*/101376>();
}

}  // namespace cudakern::projection
