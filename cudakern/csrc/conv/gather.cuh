// The device's half of a Gather.
#pragma once

#include "conv/gather.hpp"
#include "sm80/copy.cuh"

namespace cudakern::conv {

/// One vector of K, or of the columns of the weight's gradient: some channels of one tap.
struct Tap {
  Site site;
  int bytes;  // none from the lattice's end on

  CUTE_DEVICE Tap(const Gather& gather, const Lattice& taps, int index, int end) {
    Point point = taps.digits.locate(index);
    site = taps.site(point);
    int left = gather.group_bytes - point.at[0] * sm80::kVectorBytes;
    bytes = index < end ? min(left, sm80::kVectorBytes) : 0;
  }

  CUTE_DEVICE sm80::Vector at(const Gather& gather, const Site& position) const {
    bool is_inside = gather.is_inside(position.coordinates + site.coordinates);
    return {gather.data + (position.image + site.image), is_inside ? bytes : 0};
  }
};

}  // namespace cudakern::conv
