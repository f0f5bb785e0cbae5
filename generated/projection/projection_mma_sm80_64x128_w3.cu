// Generated from templates/projection/resident.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "projection/resident.cuh"

namespace cudakern::projection {

struct projection_mma_sm80_bf16_64x128_w3 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Stage = ProjectionStage<Math, /*C=*/128, /*warpgroups=*/3, /*panel bytes=*/101120>;
};

const Kernel& projection_mma_sm80_bf16_64x128_w3_kernel() {
  return projection_kernel<projection_mma_sm80_bf16_64x128_w3, /*shared bytes=*/101376>();
}

struct projection_mma_sm80_f16_64x128_w3 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Stage = ProjectionStage<Math, /*C=*/128, /*warpgroups=*/3, /*panel bytes=*/101120>;
};

const Kernel& projection_mma_sm80_f16_64x128_w3_kernel() {
  return projection_kernel<projection_mma_sm80_f16_64x128_w3, /*shared bytes=*/101376>();
}

}  // namespace cudakern::projection
