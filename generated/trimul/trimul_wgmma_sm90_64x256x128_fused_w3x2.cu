// Generated from templates/trimul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "trimul/wgmma.cuh"

namespace cudakern::trimul {

struct trimul_wgmma_sm90_bf16_64x256x128_fused_w3x2 {
  using Math = Arithmetic<bf16, /*terms=*/1>;
  using First = Project<Math, /*held C=*/256, /*warpgroups=*/3, /*panel bytes=*/207360>;
  using Last = Emit<Math, /*held C=*/256, /*H=*/128, /*streamed=*/false, /*warpgroups=*/2,
                    /*panel bytes=*/197632>;
};

const Kernel& trimul_wgmma_sm90_bf16_64x256x128_fused_w3x2_kernel() {
  return wgmma_kernel<trimul_wgmma_sm90_bf16_64x256x128_fused_w3x2, /*C=*/256,
                      /*shared bytes=*/232448>();
}

struct trimul_wgmma_sm90_f16_64x256x128_fused_w3x2 {
  using Math = Arithmetic<f16, /*terms=*/1>;
  using First = Project<Math, /*held C=*/256, /*warpgroups=*/3, /*panel bytes=*/207360>;
  using Last = Emit<Math, /*held C=*/256, /*H=*/128, /*streamed=*/false, /*warpgroups=*/2,
                    /*panel bytes=*/197632>;
};

const Kernel& trimul_wgmma_sm90_f16_64x256x128_fused_w3x2_kernel() {
  return wgmma_kernel<trimul_wgmma_sm90_f16_64x256x128_fused_w3x2, /*C=*/256,
                      /*shared bytes=*/232448>();
}

}  // namespace cudakern::trimul
