#include "core/tensor_map.hpp"

#include "core/driver.hpp"

namespace cudakern {

CUtensorMap TensorMapShape::encode(const void* address) const {
  static const auto encode_tiled = CUDAKERN_DRIVER_FUNCTION(cuTensorMapEncodeTiled);

  cuuint64_t dims[4], stride_bytes[3];
  for (int mode = 0; mode < 4; ++mode) dims[mode] = extents[mode];
  for (int mode = 1; mode < 4; ++mode) {
    stride_bytes[mode - 1] = extents[mode] > 1 ? strides[mode - 1] * element_bytes : kTmaAlignment;
  }
  cuuint32_t box_dims[4] = {cuuint32_t(box[0]), cuuint32_t(box[1]), 1, 1};
  cuuint32_t steps[4] = {1, 1, 1, 1};

  // TMA only moves bits and fills with zeros, so an element's size is all that matters.
  auto type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
              : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  int width_bytes = box[0] * element_bytes;
  auto swizzle = width_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                 : width_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  CUresult status =
      encode_tiled(&map, type, 4, const_cast<void*>(address), dims, stride_bytes, box_dims, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw CudaError("cuTensorMapEncodeTiled failed with driver error " + std::to_string(status));
  }
  return map;
}

}  // namespace cudakern
