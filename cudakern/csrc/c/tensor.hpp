// Converts a caller's DLTensor, in which anything may be wrong, to the core's validated Tensor.
#pragma once

#include "c/status.hpp"
#include "core/problem.hpp"

namespace cudakern::c {

/// The address range of a tensor or a workspace.
struct Extent {
  uintptr_t first = 0;
  uint64_t bytes = 0;

  bool overlaps(const Extent& other) const {
    return bytes && other.bytes &&
           (first < other.first ? other.first - first < bytes : first - other.first < other.bytes);
  }
};

struct LocatedTensor {
  Tensor tensor;  // its stride is 0 along a size under 2, so that equal layouts compare equal
  Extent extent;  // with no data, it starts at the byte offset
  int ordinal;
};

/// Throws std::invalid_argument, whose message has `name`.
LocatedTensor read_tensor(const std::string& name, const DLTensor& given);

bool same_layout(const Tensor& a, const Tensor& b);

/// False only if each dimension's stride exceeds the span of the dimensions with smaller strides.
bool may_overlap_itself(const Tensor& tensor);

/// Gives the tensor this shape, with stride 0 along each dimension that it is repeated in.
void broadcast(const char* name, Tensor& tensor, const std::vector<int64_t>& shape);

/// "[2, 3]"
std::string to_text(const std::vector<int64_t>& values);
/// "float16 [2, 3] with strides [3, 1]"
std::string to_text(const Tensor& tensor);

}  // namespace cudakern::c
