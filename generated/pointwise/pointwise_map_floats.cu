// Generated from templates/pointwise/map.cu.j2 by `python -m codegen`. Do not edit.
#include "pointwise/operations.cuh"

namespace cudakern::pointwise {

const Kernel& pointwise_map_bf16_kernel() {
  static const MapKernel kernel(DType::bf16, {
      map_instance<Add, bf16, bf16, bf16>(),
      map_instance<Add, bf16, Promoted<bf16>, Promoted<bf16>>(),
      map_instance<Arange, bf16>(),
      map_instance<Polynomial, bf16, bf16, bf16>(),
  });
  return kernel;
}

const Kernel& pointwise_map_f16_kernel() {
  static const MapKernel kernel(DType::f16, {
      map_instance<Add, f16, f16, f16>(),
      map_instance<Add, f16, Promoted<f16>, Promoted<f16>>(),
      map_instance<Arange, f16>(),
      map_instance<Polynomial, f16, f16, f16>(),
  });
  return kernel;
}

const Kernel& pointwise_map_f32_kernel() {
  static const MapKernel kernel(DType::f32, {
      map_instance<Add, f32, f32, f32>(),
      map_instance<Add, f32, Promoted<f32>, Promoted<f32>>(),
      map_instance<Arange, f32>(),
      map_instance<Polynomial, f32, f32, f32>(),
  });
  return kernel;
}

const Kernel& pointwise_map_f64_kernel() {
  static const MapKernel kernel(DType::f64, {
      map_instance<Add, f64, f64, f64>(),
      map_instance<Add, f64, Promoted<f64>, Promoted<f64>>(),
      map_instance<Arange, f64>(),
      map_instance<Polynomial, f64, f64, f64>(),
  });
  return kernel;
}

}  // namespace cudakern::pointwise
