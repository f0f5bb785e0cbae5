// Generated from templates/pointwise/map.cu.j2 by `python -m codegen`. Do not edit.
#include "pointwise/operations.cuh"

namespace cudakern::pointwise {

const Kernel& pointwise_map_i8_kernel() {
  static const MapKernel kernel(DType::i8, {
      map_instance<Add, i8, i8, i8>(),
      map_instance<Add, i8, Promoted<i8>, Promoted<i8>>(),
      map_instance<Arange, i8>(),
  });
  return kernel;
}

const Kernel& pointwise_map_i16_kernel() {
  static const MapKernel kernel(DType::i16, {
      map_instance<Add, i16, i16, i16>(),
      map_instance<Add, i16, Promoted<i16>, Promoted<i16>>(),
      map_instance<Arange, i16>(),
  });
  return kernel;
}

const Kernel& pointwise_map_i32_kernel() {
  static const MapKernel kernel(DType::i32, {
      map_instance<Add, i32, i32, i32>(),
      map_instance<Add, i32, Promoted<i32>, Promoted<i32>>(),
      map_instance<Arange, i32>(),
  });
  return kernel;
}

const Kernel& pointwise_map_i64_kernel() {
  static const MapKernel kernel(DType::i64, {
      map_instance<Add, i64, i64, i64>(),
      map_instance<Add, i64, Promoted<i64>, Promoted<i64>>(),
      map_instance<Arange, i64>(),
  });
  return kernel;
}

const Kernel& pointwise_map_u8_kernel() {
  static const MapKernel kernel(DType::u8, {
      map_instance<Add, u8, u8, u8>(),
      map_instance<Add, u8, Promoted<u8>, Promoted<u8>>(),
      map_instance<Arange, u8>(),
  });
  return kernel;
}

const Kernel& pointwise_map_boolean_kernel() {
  static const MapKernel kernel(DType::boolean, {
      map_instance<Add, boolean, boolean, boolean>(),
  });
  return kernel;
}

}  // namespace cudakern::pointwise
