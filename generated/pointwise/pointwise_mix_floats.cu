// Generated from templates/pointwise/mix.cu.j2 by `python -m codegen`. Do not edit.
#include "pointwise/mix.cuh"

namespace cudakern::pointwise {

const Kernel& pointwise_mix_bf16_kernel() {
  static const MixKernel kernel(DType::bf16, {
      mix_instance<mix_kernel<bf16, bf16>>(Operation::mix, DType::bf16),
      mix_instance<gradient_kernel<bf16>>(Operation::mix_grad, DType::bf16),
  });
  return kernel;
}

const Kernel& pointwise_mix_f16_kernel() {
  static const MixKernel kernel(DType::f16, {
      mix_instance<mix_kernel<f16, f16>>(Operation::mix, DType::f16),
      mix_instance<gradient_kernel<f16>>(Operation::mix_grad, DType::f16),
  });
  return kernel;
}

const Kernel& pointwise_mix_f32_kernel() {
  static const MixKernel kernel(DType::f32, {
      mix_instance<mix_kernel<f32, f32>>(Operation::mix, DType::f32),
      mix_instance<mix_kernel<f32, u8>>(Operation::mix, DType::u8),
      mix_instance<gradient_kernel<f32>>(Operation::mix_grad, DType::f32),
      mix_instance<classes_kernel<f32>>(Operation::mix_classes, std::nullopt),
  });
  return kernel;
}

const Kernel& pointwise_mix_f64_kernel() {
  static const MixKernel kernel(DType::f64, {
      mix_instance<mix_kernel<f64, f64>>(Operation::mix, DType::f64),
      mix_instance<gradient_kernel<f64>>(Operation::mix_grad, DType::f64),
      mix_instance<classes_kernel<f64>>(Operation::mix_classes, std::nullopt),
  });
  return kernel;
}

}  // namespace cudakern::pointwise
