// See window.hpp.
#include "pairwise/window.hpp"

namespace cudakern::pairwise {

Step in_order(std::vector<Step> steps) {
  return [steps = std::move(steps)](const Call& call) {
    for (const Step& step : steps) step(call);
  };
}

Grid Window::grid() const {
  return {int(rows), int(columns), int(tiles()), cutlass::FastDivmod(pitch),
          cutlass::FastDivmod(plane() / kTilePairs)};
}

PairTensor Window::crop(PairTensor pairs) const {
  pairs.offset += first_row * pairs.row + first_column * pairs.column;
  return pairs;
}

PairTensor Window::planes(Address first, DType dtype, int channels) const {
  int bytes = dtype_bytes(dtype);
  int64_t channel = plane() * bytes;
  return {{first, dtype, bytes}, channels * channel, pitch * bytes, bytes, channel, channels};
}

void Window::check() const {
  constexpr int64_t kMaxCount = (int64_t{1} << 31) - (1 << 16);
  if (items == 0 || rows == 0 || columns == 0)
    throw Refusal("needs every dimension to be at least 1");
  if (plane() > kMaxCount || tiles() > kMaxCount) {
    throw Refusal("needs under 2^31 pairs an item, and under 2^37 in all");
  }
}

}  // namespace cudakern::pairwise
