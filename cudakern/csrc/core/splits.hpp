// Into how many pieces K is worth splitting, when the tiles alone do not fill the GPU.
#pragma once

#include <algorithm>
#include <set>

#include "core/problem.hpp"

namespace cudakern {

constexpr int kShortestSplit = 512;  // bytes of K; less does not pay for the partial sums

/// The splits, of at most `most`, that fill half of the GPU, all of it, or clearly more in later
/// waves. `resident` tiles run at once.
inline std::set<int> filling_splits(int64_t tiles, int64_t most, int64_t resident) {
  auto fill = [&](int64_t split) {
    return double(tiles * split) / round_up(tiles * split, resident);
  };
  auto filling = [&](int64_t slots) {
    return int(std::max<int64_t>(1, std::min(slots / tiles, most)));
  };
  std::set<int> splits{filling(resident / 2), filling(resident)};
  for (int waves = 2; waves <= 4; ++waves) {
    int split = filling(waves * resident);
    if (fill(split) > 1.12 * fill(*splits.rbegin())) splits.insert(split);
  }
  return splits;
}

}  // namespace cudakern
