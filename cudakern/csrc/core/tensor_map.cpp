// Calls the driver's encoders of tiled and im2col TMA descriptors.
#include "core/tensor_map.hpp"

#include "core/driver.hpp"
#include "core/five_mode_map.hpp"

namespace cudakern {
namespace {

/// What both kinds of map tell the driver.
struct Description {
  cuuint64_t dims[5], stride_bytes[4];
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;

  template <class Shape>
  Description(const Shape& shape, int rank, int box_width) {
    int bytes = shape.element_bytes;
    for (int mode = 0; mode < rank; ++mode) dims[mode] = shape.extents[mode];
    for (int mode = 1; mode < rank; ++mode) {
      stride_bytes[mode - 1] = dims[mode] > 1 ? shape.strides[mode - 1] * bytes : kTmaAlignment;
    }
    // Unless it rounds, TMA only moves bits and fills with zeros, so the size is all that matters.
    type = shape.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
           : bytes == 1         ? CU_TENSOR_MAP_DATA_TYPE_UINT8
           : bytes == 2         ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    swizzle = box_width * bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
              : box_width * bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  }
};

void check_encoding(CUresult status, const std::string& function) {
  if (status == CUDA_SUCCESS) return;
  throw CudaError(function + " failed with driver error " + std::to_string(status));
}

CUtensorMap encode_tiled(const Description& tensor, int rank, const cuuint32_t* box,
                         const void* address) {
  static const auto encode = CUDAKERN_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  check_encoding(
      encode(&map, tensor.type, rank, const_cast<void*>(address), tensor.dims, tensor.stride_bytes,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "cuTensorMapEncodeTiled");
  return map;
}

}  // namespace

CUtensorMap TensorMapShape::encode(const void* address) const {
  cuuint32_t box_dims[4] = {cuuint32_t(box[0]), cuuint32_t(box[1]), 1, 1};
  return encode_tiled(Description(*this, 4, box[0]), 4, box_dims, address);
}

CUtensorMap FiveModeShape::encode(const void* address) const {
  return encode_tiled(Description(*this, 5, box[0]), 5, box.data(), address);
}

CUtensorMap Im2colShape::encode(const void* address) const {
  static const auto encode_im2col = CUDAKERN_DRIVER_FUNCTION(cuTensorMapEncodeIm2col);
  Description tensor(*this, rank, box_channels);
  cuuint32_t all_steps[5] = {1, 1, 1, 1, 1};
  std::copy_n(steps.begin(), rank - 2, all_steps + 1);
  CUtensorMap map;
  check_encoding(
      encode_im2col(&map, tensor.type, rank, const_cast<void*>(address), tensor.dims,
                    tensor.stride_bytes, lower.data(), upper.data(), box_channels, box_pixels,
                    all_steps, CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "cuTensorMapEncodeIm2col");
  return map;
}

}  // namespace cudakern
