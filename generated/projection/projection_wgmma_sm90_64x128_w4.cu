// Generated from templates/projection/resident.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "projection/resident.cuh"

namespace cudakern::projection {

struct projection_wgmma_sm90_bf16_64x128_w4 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Stage = ProjectionStage<Math, /*C=*/128, /*warpgroups=*/4, /*panel bytes=*/220672>;
};

const Kernel& projection_wgmma_sm90_bf16_64x128_w4_kernel() {
  return projection_kernel<projection_wgmma_sm90_bf16_64x128_w4, /*shared bytes=*/221184>();
}

struct projection_wgmma_sm90_f16_64x128_w4 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Stage = ProjectionStage<Math, /*C=*/128, /*warpgroups=*/4, /*panel bytes=*/220672>;
};

const Kernel& projection_wgmma_sm90_f16_64x128_w4_kernel() {
  return projection_kernel<projection_wgmma_sm90_f16_64x128_w4, /*shared bytes=*/221184>();
}

}  // namespace cudakern::projection
