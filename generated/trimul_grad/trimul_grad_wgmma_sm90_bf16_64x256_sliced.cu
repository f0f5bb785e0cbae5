// Generated from templates/trimul_grad/slice.cu.j2 by `python -m codegen`. Do not edit.
#include "trimul_grad/slice.cuh"

namespace cudakern::trimul_grad {

const Kernel& trimul_grad_wgmma_sm90_bf16_64x256_sliced_kernel() {
  return sliced_kernel</*width=*/256, /*shared bytes=*/214016>();
}

}  // namespace cudakern::trimul_grad
