// How many clusters a GPU runs at once.
#pragma once

#include <algorithm>

#include "core/kernel.hpp"

namespace cudakern::sm90 {

/// For blocks that fill an SM. A cluster stays within one GPC, and GPCs differ in size, so clusters
/// of more than two leave some SMs idle. The counts are those of an H200 with 132 SMs.
inline int resident_clusters(const Device& device, int size) {
  constexpr int kOf132[] = {132, 66, 39, 30, 22, 17, 15, 15};
  return std::max(1, kOf132[size - 1] * device.sm_count / 132);
}

}  // namespace cudakern::sm90
