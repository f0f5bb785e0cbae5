// A tile's pixels, centred and scaled to unit variance as the A operand of the projections. Only
// their moments are kept, and they are read again for each step, so they may have any width.
#pragma once

#include "trimul/lines.cuh"
#include "trimul/resident.cuh"

namespace cudakern::trimul {

/// `Before` reworks each slab as it is read.
template <class Math, class Before = Nothing>
class StreamedRows {
  using Element = typename Math::Element;

 public:
  CUTLASS_DEVICE StreamedRows(const Lines& lines, float eps, Before before = {})
      : lines_(lines), before_(before) {
    // Deviations are from the first slab's mean, which leaves the variance nearly all of its bits.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int pass = 0; pass < 2; ++pass) {
      int width = pass == 0 ? min(lines.pixels.width, kSlabChannels) : lines.pixels.width;
      float sums[4] = {}, squares[4] = {};
      CUTLASS_PRAGMA_NO_UNROLL
      for (int slab = 0; slab * kSlabChannels < width; ++slab) {
        Fragment values = deviations(slab);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) {
          sums[i % 4] += values[i], squares[i % 4] += values[i] * values[i];
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int second = 0; second < 2; ++second) {
        auto mean_of = [&](float (&of)[4]) {
          return __fdividef(sum_over_lanes<4>(of[2 * second] + of[2 * second + 1]), width);
        };
        float mean = mean_of(sums), variance = fmaxf(mean_of(squares) - mean * mean, 0) + eps;
        if (pass == 0) means_[second] = mean;
        scales_[second] = rsqrtf(variance);
        shifts_[second] = -mean * scales_[second];
      }
    }
  }

  /// `after` reworks each slab once it is normalised.
  template <class After = Nothing>
  CUTLASS_DEVICE Fragment project(const Resident<Math>& weights, int step, After after = {}) const {
    Fragment totals{};
    weights.template start<0, true>(step, totals,
                                    [](int) { return cute::tuple<uint32_t*, int>{}; });
    weights.wait(totals);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int slab = 0; slab < slabs(); ++slab) {
      Fragment values = deviations(slab);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        values[i] = values[i] * scales_[i / 2 % 2] + shifts_[i / 2 % 2];
      }
      after(slab, values);
      cute::array<uint32_t, kPairs> terms[Math::kTerms];
      CUTLASS_PRAGMA_UNROLL
      for (auto& term : terms) take_term<Element>(values, term);

      // Tensor cores truncate as they add. So the small products come first, low * high and
      // high * low, and each slab's sum joins the total outside them.
      constexpr int kProducts = 2 * Math::kTerms - 1;
      int first = weights.slab_of(step) + slab * Math::kTerms;
      Fragment sums{};
      weights.template start<kProducts, false>(step, sums, [&](int i) {
        return cute::make_tuple(terms[kProducts > 1 && i == 0].data(), first + (i == 1));
      });
      weights.wait(sums);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) totals[i] += sums[i];
    }
    return totals;
  }

 private:
  CUTLASS_DEVICE int slabs() const { return (lines_.pixels.width - 1) / kSlabChannels + 1; }

  /// Zero past the width.
  CUTLASS_DEVICE Fragment deviations(int slab) const {
    Fragment values;
    with_access<Element, true>(lines_.pixels,
                               [&](auto access) { values = load_fragment(access, lines_, slab); });
    before_(slab, values);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) values[i] -= means_[i / 2 % 2];
    int room = lines_.pixels.width - slab * kSlabChannels;
    if (room < kSlabChannels) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        int position = position_of(i / 2) + i % 2;
        int channel = lines_.pixels.run == 8 ? channel_at(position, 8) : channel_at(position, 4);
        if (channel >= room) values[i] = 0;
      }
    }
    return values;
  }

  Lines lines_;
  Before before_;
  float means_[2] = {}, scales_[2], shifts_[2];
};

}  // namespace cudakern::trimul
