// Validates DLTensors, compares their layouts, and formats them for messages.
#include "c/tensor.hpp"

#include <algorithm>

namespace cudakern::c {
namespace {

constexpr int kMostDimensions = 32;
constexpr int kAlignment = 16;  // no kernel asks for more
// Over any GPU's memory, and small enough that the core's products of sizes cannot overflow.
constexpr int64_t kMostElements = int64_t{1} << 40;

// DLPack has named these since 0.8 and 1.1, and distributions ship older headers.
constexpr int kBool = 6, kE4m3 = 10, kE5m2 = 12;

DType read_dtype(const std::string& name, DLDataType given) {
  struct Row {
    int code;
    DType dtype;
  };
  constexpr Row kRows[] = {
      {kDLFloat, DType::f16}, {kDLBfloat, DType::bf16}, {kDLFloat, DType::f32},
      {kDLFloat, DType::f64}, {kE4m3, DType::e4m3},     {kE5m2, DType::e5m2},
      {kDLInt, DType::i8},    {kDLInt, DType::i16},     {kDLInt, DType::i32},
      {kDLInt, DType::i64},   {kDLUInt, DType::u8},     {kBool, DType::boolean}};
  CUDAKERN_REQUIRE(given.lanes == 1,
                   name + " has " + std::to_string(given.lanes) + " lanes; it must have 1");
  for (auto [code, dtype] : kRows) {
    if (given.code == code && given.bits == 8 * dtype_bytes(dtype)) return dtype;
  }
  std::string accepted;
  for (const Row& row : kRows) accepted += (accepted.empty() ? "" : ", ") + dtype_name(row.dtype);
  throw std::invalid_argument(name + " has type code " + std::to_string(given.code) + " with " +
                              std::to_string(given.bits) + " bits; it must be one of " + accepted);
}

void read_layout(const std::string& name, const DLTensor& given, Tensor& tensor) {
  CUDAKERN_REQUIRE(given.ndim >= 0 && given.ndim <= kMostDimensions,
                   name + " has ndim " + std::to_string(given.ndim) + "; it must be from 0 to " +
                       std::to_string(kMostDimensions));
  CUDAKERN_REQUIRE(given.shape || !given.ndim, name + " has dimensions, but its shape is NULL");
  tensor.shape.assign(given.shape, given.shape + given.ndim);
  tensor.strides.resize(given.ndim);
  int64_t elements = 1, last = 0;
  for (int dim = given.ndim - 1; dim >= 0; --dim) {
    int64_t size = given.shape[dim], stride = given.strides ? given.strides[dim] : elements;
    CUDAKERN_REQUIRE(size >= 0 && size <= kMostElements / elements,
                     name + " has shape " + to_text(tensor.shape) +
                         "; it must have no negative size, and at most 2^40 elements");
    if (size < 2) continue;
    CUDAKERN_REQUIRE(stride >= 0 && stride <= (kMostElements - last) / (size - 1),
                     name + " has stride " + std::to_string(stride) + " in dimension " +
                         std::to_string(dim) +
                         "; its strides must not be negative, and must span at most 2^40 elements");
    tensor.strides[dim] = stride;
    elements *= size, last += (size - 1) * stride;
  }
}

}  // namespace

LocatedTensor read_tensor(const std::string& name, const DLTensor& given) {
  int device_type = given.device.device_type;
  CUDAKERN_REQUIRE(device_type == kDLCUDA && given.device.device_id >= 0,
                   name + " has device type " + std::to_string(device_type) + " and id " +
                       std::to_string(given.device.device_id) +
                       "; it must be on kDLCUDA, with an id from 0 up");
  LocatedTensor placed{{read_dtype(name, given.dtype)}, {}, given.device.device_id};
  Tensor& tensor = placed.tensor;
  read_layout(name, given, tensor);

  Extent& extent = placed.extent;
  extent.bytes = tensor.span_bytes();
  uintptr_t end;
  CUDAKERN_REQUIRE(!__builtin_add_overflow(reinterpret_cast<uintptr_t>(given.data),
                                           given.byte_offset, &extent.first) &&
                       !__builtin_add_overflow(extent.first, extent.bytes, &end),
                   name + " has byte_offset " + std::to_string(given.byte_offset) +
                       ", which takes it past the end of all memory");
  uintptr_t bits = (extent.bytes ? extent.first : 0) | kAlignment;
  tensor.alignment = static_cast<int>(bits & -bits);
  CUDAKERN_REQUIRE(tensor.alignment >= dtype_bytes(tensor.dtype),
                   name + "'s data plus byte_offset must be a multiple of its element's " +
                       std::to_string(dtype_bytes(tensor.dtype)) + " bytes");
  return placed;
}

bool same_layout(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape && (a.strides == b.strides || !a.span_bytes());
}

bool may_overlap_itself(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> modes;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] == 0) return false;
    if (tensor.shape[dim] > 1) modes.emplace_back(tensor.strides[dim], tensor.shape[dim]);
  }
  std::sort(modes.begin(), modes.end());
  int64_t reach = 0;
  for (auto [stride, size] : modes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

void broadcast(const char* name, Tensor& tensor, const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size());
  int missing = int(shape.size()) - tensor.rank();
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    CUDAKERN_REQUIRE(
        missing >= 0 && (tensor.shape[dim] == 1 || tensor.shape[dim] == shape[missing + dim]),
        name + (" must broadcast to " + to_text(shape)));
    if (tensor.shape[dim] != 1) strides[missing + dim] = tensor.strides[dim];
  }
  tensor.shape = shape, tensor.strides = strides;
}

std::string to_text(const std::vector<int64_t>& values) {
  std::string text;
  for (int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

std::string to_text(const Tensor& tensor) {
  std::string text = dtype_name(tensor.dtype) + " " + to_text(tensor.shape);
  return tensor.is_dense() ? text : text + " with strides " + to_text(tensor.strides);
}

}  // namespace cudakern::c
