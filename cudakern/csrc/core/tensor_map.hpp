// TMA descriptors, with the errors that CUTLASS's builder drops under NDEBUG.
#pragma once

#include <cuda.h>

#include <array>

#include "core/problem.hpp"

namespace cudakern {

/// TMA needs the address and every stride but the first to be multiples of this many bytes.
constexpr int kTmaAlignment = 16;
constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;  // bytes

/// A batch of matrices, contiguous mode first, and the box that one TMA instruction moves. In
/// shared memory the box is swizzled over its width, which must be 32, 64 or 128 bytes.
struct TensorMapShape {
  int element_bytes;
  std::array<int64_t, 4> extents;
  std::array<int64_t, 3> strides;  // of modes 1 to 3, in elements; ignored where the extent is 1
  std::array<int, 2> box;

  CUtensorMap encode(const void* address) const;
};

}  // namespace cudakern
