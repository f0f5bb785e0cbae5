// A tile's pixels, centred and scaled to unit variance, as the A operand of the projections.
//
// HeldRows keeps them in registers. StreamedRows keeps only their moments and reads them again for
// each step, so it takes any width. Both survive a mean far from zero.
#pragma once

#include "trimul/lines.cuh"
#include "trimul/resident.cuh"

namespace cudakern::trimul {

template <class Math, int kWidth>
class HeldRows {
  using Element = typename Math::Element;
  static constexpr int kGroups = kWidth / 32;
  static_assert(Math::kTerms == 1, "two terms are streamed");
  static_assert(kWidth % kSlabChannels == 0, "slabs are whole");

  struct AsItIs {
    CUTLASS_DEVICE float2 operator()(int, float2 value) const { return value; }
  };

 public:
  static constexpr int kSlabs = kWidth / kSlabChannels;

  CUTLASS_DEVICE HeldRows(const Lines& lines, float eps) {
    with_access<Element, false>(lines.pixels, [&](auto access) {
      using Access = decltype(access);
      constexpr bool kIsPacked = !Math::kIsScaled && Access::kRun == 8;
      constexpr bool kHasRoom = kIsPacked || kWidth <= (Access::kRun == 8 ? 384 : 128);
      typename Access::Bits bits[2][kGroups];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; kHasRoom && i < 2 * kGroups; ++i) {
        bits[i / kGroups][i % kGroups] = Access::fetch(lines, i / kGroups, i % kGroups);
      }
      auto read = [&](int second, int group) {
        bool is_here = kHasRoom && !kIsPacked;
        return Access::widen(is_here ? bits[second][group] : Access::fetch(lines, second, group));
      };
      if constexpr (kIsPacked) {
        auto word = [&](int pair) { return (&bits[pair % 2][pair / 8][0].x)[pair / 2 % 4]; };
        normalise_packed<8, 2>(lines.pixels.width, eps, word, read);
      } else {
        CUTLASS_PRAGMA_UNROLL
        for (int second = 0; second < 2; ++second) {
          normalise<Access::kRun, kWidth <= 384 ? kGroups : 4>(second, lines.pixels.width, eps,
                                                               read);
        }
      }
    });
  }

  /// From a tile of planes in shared memory. `unscale(position)` gives two channels' factors, and
  /// `after(pair, value)` reworks each pair once it is normalised.
  template <class Unscale, class After = AsItIs>
  CUTLASS_DEVICE HeldRows(const char* tile, int width, float eps, Unscale unscale,
                          After after = {}) {
    uint32_t bits[kWidth / 4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWidth / 4; i += 4) {
      auto* line = reinterpret_cast<const cute::uint128_t*>(tile + transposing_offset() + i * 512);
      cute::SM75_U16x8_LDSM_T::copy(*line, bits[i], bits[i + 1], bits[i + 2], bits[i + 3]);
    }
    auto read = [&](int second, int group) {
      Group values;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        int pair = 8 * group + 2 * i + second;
        float2 value = widen_pair<Element>(bits[pair]), factor = unscale(position_of(pair));
        values[2 * i] = value.x * factor.x, values[2 * i + 1] = value.y * factor.y;
      }
      return values;
    };
    if constexpr (!Math::kIsScaled && std::is_same_v<After, AsItIs>) {
      normalise_packed<kNaturalRun, kGroups>(
          width, eps, [&](int pair) { return bits[pair]; }, read);
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int second = 0; second < 2; ++second) {
        normalise<kNaturalRun, kGroups>(second, width, eps, read, after);
      }
    }
  }

  /// The tensor cores work on a step between start() and finish().
  CUTLASS_DEVICE void start(const Resident<Math>& weights, int step, Fragment& sums) {
    weights.template start<kSlabs>(
        sums, [&](int i) { return cute::make_tuple(pairs_ + i * kPairs, step * kSlabs + i); });
  }

  CUTLASS_DEVICE Fragment finish(const Resident<Math>& weights, int step, Fragment& sums) const {
    weights.wait(sums);
    return weights.finish(sums, step, {scales_[0], scales_[1]});
  }

  CUTLASS_DEVICE Fragment project(const Resident<Math>& weights, int step) {
    Fragment sums{};
    start(weights, step, sums);
    return finish(weights, step, sums);
  }

 private:
  /// One pixel, in fp32. `read(second, group)` gives zeros past the width, a multiple of kRun.
  /// Unless all of its groups are kept in registers, it is read twice.
  ///
  /// Deviations are from the first channel. It is within sqrt(C) standard deviations of the mean,
  /// so the variance loses at most 10 of its 24 bits.
  template <int kRun, int kKept, class Read, class After = AsItIs>
  CUTLASS_DEVICE void normalise(int second, int width, float eps, Read read, After after = {},
                                bool is_wanted = true) {
    Group kept[kKept];
    float pivot, sums[2] = {}, squares[2] = {};
    auto deviate = [&](int first, bool sets_pivot) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kKept; ++i) kept[i] = read(second, first + i);
      if (sets_pivot) pivot = __shfl_sync(~0u, kept[0][0], 0, 4);
      int room = width - 32 * first - quad_lane() * kRun;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8 * kKept; ++i)
        kept[i / 8][i % 8] -= i / kRun * 4 * kRun < room ? pivot : 0;
    };
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < kGroups; first += kKept) {
      deviate(first, first == 0);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8 * kKept; ++i) {
        float value = kept[i / 8][i % 8];
        sums[i % 2] += value, squares[i % 2] += value * value;
      }
    }
    float share = reciprocal(width), mean = sum_over_lanes<4>(sums[0] + sums[1]) * share;
    float variance = sum_over_lanes<4>(squares[0] + squares[1]) * share - mean * mean;
    float scale = reciprocal_root(variance + eps), shift = -mean * scale;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (kKept < kGroups && i % (4 * kKept) == 0) deviate(i / 4, false);
      const float* pair = &kept[i / 4 % kKept][i % 4 * 2];
      float2 value = after(2 * i + second, {pair[0] * scale + shift, pair[1] * scale + shift});
      if (is_wanted) pairs_[2 * i + second] = round_pair<Element>(value.x, value.y);
    }
  }

  /// Both pixels, two bf16 values an instruction, at under half the cost. Sums leave bf16 after
  /// eight terms, and what rounding takes from the scale is made up after the product. That is
  /// accurate only while the mean is small, so any other pixel goes through normalise().
  template <int kRun, int kKept, class Word, class Read>
  CUTLASS_DEVICE void normalise_packed(int width, float eps, Word word, Read read) {
    auto packed = [](uint32_t bits) { return reinterpret_cast<nv_bfloat162&>(bits); };
    auto total = [](nv_bfloat162 of) { return __low2float(of) + __high2float(of); };
    bool is_off_centre[2];
    CUTLASS_PRAGMA_UNROLL
    for (int second = 0; second < 2; ++second) {
      float sum = 0, squares = 0;
      CUTLASS_PRAGMA_UNROLL
      for (int first = second; first < kWidth / 4; first += kPairs) {
        nv_bfloat162 some = packed(word(first)), some_squares = __hmul2(some, some);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 2; i < kPairs; i += 2) {
          nv_bfloat162 next = packed(word(first + i));
          some = __hadd2(some, next), some_squares = __hfma2(next, next, some_squares);
        }
        sum += total(some), squares += total(some_squares);
      }
      float share = reciprocal(width), mean = sum_over_lanes<4>(sum) * share;
      float variance = sum_over_lanes<4>(squares) * share - mean * mean;
      is_off_centre[second] = !(4 * mean * mean <= variance);
      float exact = reciprocal_root(variance + eps);
      nv_bfloat162 scale = __float2bfloat162_rn(exact);
      nv_bfloat162 shift = __float2bfloat162_rn(-mean * __low2float(scale));
      scales_[second] = is_off_centre[second] ? 1 : exact * reciprocal(__low2float(scale));
      CUTLASS_PRAGMA_UNROLL
      for (int i = second; i < kWidth / 4; i += 2) {
        nv_bfloat162 value = __hfma2(packed(word(i)), scale, shift);
        pairs_[i] = reinterpret_cast<uint32_t&>(value);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int second = 0; second < 2; ++second) {
      if (!__any_sync(~0u, is_off_centre[second])) continue;
      normalise<kRun, kKept>(second, width, eps, read, {}, is_off_centre[second]);
    }
  }

  uint32_t pairs_[kWidth / 4];
  float scales_[2] = {1, 1};
};

/// Leaves a slab as it is.
struct Unchanged {
  CUTLASS_DEVICE void operator()(int, Fragment&) const {}
};

/// `Before` reworks each slab as it is read.
template <class Math, class Before = Unchanged>
class StreamedRows {
  using Element = typename Math::Element;

 public:
  CUTLASS_DEVICE StreamedRows(const Lines& lines, float eps, Before before = {})
      : lines_(lines), before_(before) {
    // The second pass also sums the deviations, which is what the first mean lost to rounding.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int pass = 0; pass < 2; ++pass) {
      float sums[4] = {}, squares[4] = {};
      CUTLASS_PRAGMA_NO_UNROLL
      for (int slab = 0; slab < slabs(); ++slab) {
        Fragment values = deviations(slab);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) {
          sums[i % 4] += values[i], squares[i % 4] += values[i] * values[i];
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int second = 0; second < 2; ++second) {
        auto mean_of = [&](float (&of)[4]) {
          return __fdividef(sum_over_lanes<4>(of[2 * second] + of[2 * second + 1]),
                            lines.pixels.width);
        };
        float mean = mean_of(sums), variance = fmaxf(mean_of(squares) - mean * mean, 0) + eps;
        if (pass == 0) means_[second] = mean;
        scales_[second] = rsqrtf(variance);
        shifts_[second] = -mean * scales_[second];
      }
    }
  }

  /// `after` reworks each slab once it is normalised.
  template <class After = Unchanged>
  CUTLASS_DEVICE Fragment project(const Resident<Math>& weights, int step, After after = {}) const {
    Fragment totals{};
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
      weights.template start<kProducts>(sums, [&](int i) {
        return cute::make_tuple(terms[kProducts > 1 && i == 0].data(), first + (i == 1));
      });
      weights.wait(sums);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) totals[i] += sums[i];
    }
    return weights.finish(totals, step);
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

/// A width of 0 streams.
template <class Math, int kWidth>
using Rows = std::conditional_t<kWidth == 0, StreamedRows<Math>, HeldRows<Math, kWidth>>;

}  // namespace cudakern::trimul
