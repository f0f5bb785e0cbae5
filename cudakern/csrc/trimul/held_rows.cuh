// A tile's pixels, centred and scaled to unit variance, and kept in registers as the A operand of
// the projections.
#pragma once

#include "trimul/lines.cuh"
#include "trimul/resident.cuh"

namespace cudakern::trimul {

/// kRegisters is what a thread can spare for the rows while it normalises them.
template <class Math, int kWidth, int kRegisters>
class HeldRows {
  using Element = typename Math::Element;
  static constexpr int kGroups = kWidth / 32;
  static constexpr int kMostKept = kWidth / 2 <= kRegisters ? kGroups : 2;
  using Groups = cute::array<Group, 2>;  // of a thread's two pixels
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
      auto read = [&](int group) {
        return Groups{Access::widen(Access::fetch(lines, 0, group)),
                      Access::widen(Access::fetch(lines, 1, group))};
      };
      if constexpr (!Math::kIsScaled && Access::kRun == 8) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kGroups; ++i) {
          uint4 bits = Access::fetch(lines, i / kGroups, i % kGroups)[0];
          uint32_t* to = pairs_ + i % kGroups * 8 + i / kGroups;
          to[0] = bits.x, to[2] = bits.y, to[4] = bits.z, to[6] = bits.w;
        }
        normalise_packed<8>(lines.pixels.width, eps, read);
      } else {
        normalise<Access::kRun, kMostKept>(lines.pixels.width, eps, read);
      }
    });
  }

  /// From a tile of planes in shared memory. `unscale(position)` gives two channels' factors, and
  /// `after(pair, value)` reworks each pair once it is normalised.
  template <class Unscale, class After = AsItIs>
  CUTLASS_DEVICE HeldRows(const char* tile, int width, float eps, Unscale unscale,
                          After after = {}) {
    auto load = [line = tile + transposing_offset()](int group, uint32_t* pairs) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; i += 4) {
        auto* from = reinterpret_cast<const cute::uint128_t*>(line + (8 * group + i) * 512);
        cute::SM75_U16x8_LDSM_T::copy(*from, pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
      }
    };
    auto read = [&](int group) {
      uint32_t pairs[8];
      load(group, pairs);
      Groups values;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        float2 value = widen_pair<Element>(pairs[i]), factor = unscale(32 * group + position_of(i));
        values[i % 2][i / 2 * 2] = value.x * factor.x;
        values[i % 2][i / 2 * 2 + 1] = value.y * factor.y;
      }
      return values;
    };
    if constexpr (!Math::kIsScaled && std::is_same_v<After, AsItIs>) {
      CUTLASS_PRAGMA_UNROLL
      for (int group = 0; group < kGroups; ++group) load(group, pairs_ + 8 * group);
      normalise_packed<kNaturalRun>(width, eps, read);
    } else {
      normalise<kNaturalRun, kMostKept>(width, eps, read, after);
    }
  }

  /// As a fragment has them, slab after slab.
  CUTLASS_DEVICE const uint32_t* pairs() const { return pairs_; }

  /// The reciprocal of a pixel's standard deviation.
  CUTLASS_DEVICE float scale(int second) const { return scales_[second]; }

  /// Calls `meanwhile` while the tensor cores finish.
  template <class Meanwhile = Nothing>
  CUTLASS_DEVICE Fragment project(const Resident<Math>& weights, int step,
                                  Meanwhile meanwhile = {}) {
    Fragment sums{};
    weights.template start<kSlabs, true>(step, sums, [&](int i) {
      return cute::make_tuple(pairs_ + i * kPairs, step * kSlabs + i);
    });
    meanwhile();
    weights.wait(sums);
    return sums;
  }

 private:
  /// In fp32. `read(group)` gives zeros past the width, which is a multiple of kRun. Unless all the
  /// groups are kept in registers, each is read twice. A pixel that `is_done` stays as it is.
  ///
  /// Deviations are from the first channel. It is within sqrt(C) standard deviations of the mean,
  /// so the variance loses at most 10 of its 24 bits.
  template <int kRun, int kKept, class Read, class After = AsItIs>
  CUTLASS_DEVICE void normalise(int width, float eps, Read read, After after = {},
                                cute::array<bool, 2> is_done = {}) {
    Groups kept[kKept];
    float pivots[2], sums[2] = {}, squares[2] = {}, scales[2], shifts[2];
    auto for_each_kept = [&](auto body) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16 * kKept; ++i) {
        body(kept[i / 16][i / 8 % 2][i % 8], i / 8 % 2, i / 16 * 8 + i % 8);
      }
    };
    auto deviate = [&](int first, bool sets_pivots) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kKept; ++i) kept[i] = read(first + i);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; sets_pivots && i < 2; ++i) pivots[i] = __shfl_sync(~0u, kept[0][i][0], 0, 4);
      int room = width - 32 * first - quad_lane() * kRun;
      for_each_kept([&](float& value, int second, int i) {
        // A selection would take a register for each run.
        asm("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p sub.f32 %0, %0, %1; }"
            : "+f"(value)
            : "f"(pivots[second]), "r"(i / kRun * 4 * kRun), "r"(room));
      });
    };

    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < kGroups; first += kKept) {
      deviate(first, first == 0);
      for_each_kept([&](float value, int second, int) {
        sums[second] += value, squares[second] += value * value;
      });
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      float share = reciprocal(width), mean = sum_over_lanes<4>(sums[i]) * share;
      float variance = sum_over_lanes<4>(squares[i]) * share - mean * mean;
      scales[i] = reciprocal_root(variance + eps), shifts[i] = -mean * scales[i];
      if (!is_done[i]) scales_[i] = scales[i];
    }
    cute::for_each(cute::make_int_sequence<kGroups / kKept>{}, [&](auto chunk) {
      constexpr int first = chunk * kKept;
      if (kKept < kGroups) deviate(first, false);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8 * kKept; ++i) {
        const float* pair = &kept[i / 8][i % 2][i % 8 / 2 * 2];
        float scale = scales[i % 2], shift = shifts[i % 2];
        float2 value = after(8 * first + i, {pair[0] * scale + shift, pair[1] * scale + shift});
        if (!is_done[i % 2]) pairs_[8 * first + i] = round_pair<Element>(value.x, value.y);
      }
    });
  }

  /// In place, two bf16 values an instruction, at half the cost. Sums leave bf16 after eight terms,
  /// and the scale is the sum of two. That is accurate only while the mean is small, so any other
  /// pixel goes through normalise().
  template <int kRun, class Read>
  CUTLASS_DEVICE void normalise_packed(int width, float eps, Read read) {
    auto* packed = reinterpret_cast<nv_bfloat162*>(pairs_);
    auto total = [](nv_bfloat162 of) { return __low2float(of) + __high2float(of); };
    cute::array<bool, 2> is_done;
    CUTLASS_PRAGMA_UNROLL
    for (int second = 0; second < 2; ++second) {
      float sum = 0, squares = 0;
      CUTLASS_PRAGMA_UNROLL
      for (int first = second; first < kWidth / 4; first += kPairs) {
        nv_bfloat162 some = packed[first], some_squares = __hmul2(some, some);
        CUTLASS_PRAGMA_UNROLL
        for (int i = first + 2; i < first + kPairs; i += 2) {
          some = __hadd2(some, packed[i]);
          some_squares = __hfma2(packed[i], packed[i], some_squares);
        }
        sum += total(some), squares += total(some_squares);
      }
      float share = reciprocal(width), mean = sum_over_lanes<4>(sum) * share;
      float variance = sum_over_lanes<4>(squares) * share - mean * mean;
      is_done[second] = 4 * mean * mean <= variance;
      float scale = scales_[second] = reciprocal_root(variance + eps);
      nv_bfloat162 high = __float2bfloat162_rn(scale), shift = __float2bfloat162_rn(-mean * scale);
      nv_bfloat162 low = __float2bfloat162_rn(scale - __low2float(high));
      cute::for_each(cute::make_int_sequence<kWidth / 8>{}, [&](auto i) {
        nv_bfloat162& pair = packed[2 * i + second];
        pair = __hfma2(pair, high, __hfma2(pair, low, shift));
      });
    }
    if (__builtin_expect(!__all_sync(~0u, is_done[0] && is_done[1]), false)) {
      normalise<kRun, 1>(width, eps, read, {}, is_done);
    }
  }

  uint32_t pairs_[kWidth / 4];
  float scales_[2];
};

}  // namespace cudakern::trimul
