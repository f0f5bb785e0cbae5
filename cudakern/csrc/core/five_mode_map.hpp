// A TMA descriptor whose box spans more modes than TensorMapShape's does.
#pragma once

#include "core/tensor_map.hpp"

namespace cudakern {

/// The members are as in TensorMapShape.
struct FiveModeShape {
  int element_bytes;
  std::array<int64_t, 5> extents;
  std::array<int64_t, 4> strides;
  std::array<uint32_t, 5> box;
  bool rounds_to_tf32 = false;

  CUtensorMap encode(const void* address) const;
};

}  // namespace cudakern
