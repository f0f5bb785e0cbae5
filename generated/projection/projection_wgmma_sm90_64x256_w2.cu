// Generated from templates/projection/resident.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "projection/resident.cuh"

namespace cudakern::projection {

struct projection_wgmma_sm90_f16_64x256_w2 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Stage = ProjectionStage<Math, /*C=*/256, /*warpgroups=*/2, /*panel bytes=*/232192>;
};

const Kernel& projection_wgmma_sm90_f16_64x256_w2_kernel() {
  return projection_kernel<projection_wgmma_sm90_f16_64x256_w2, /*shared bytes=*/232448>();
}

}  // namespace cudakern::projection
