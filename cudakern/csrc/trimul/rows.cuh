// A tile's pixels, centred and scaled to unit variance, as the A operand of the projections.
//
// HeldRows reads them once and keeps them in registers. StreamedRows keeps only their moments and
// reads them again for each step, so it takes any width. Both find the variance from deviations,
// which survives a mean far from zero.
#pragma once

#include "trimul/lines.cuh"
#include "trimul/resident.cuh"

namespace cudakern::trimul {

template <class Math, int kWidth>
class HeldRows {
  using Element = typename Math::Element;
  static constexpr int kGroups = kWidth / 32;
  // A pixel is normalised in fp32, and a wide one fits in the registers only piece by piece.
  static constexpr int kPieces = kWidth > 384 ? 6 : 1;
  static constexpr int kPieceGroups = kGroups / kPieces;
  static_assert(Math::kTerms == 1, "two terms are streamed");
  static_assert(kWidth % kSlabChannels == 0 && kGroups % kPieces == 0,
                "slabs and pieces are whole");

 public:
  static constexpr bool kIsStreamed = false;
  static constexpr int kSlabs = kWidth / kSlabChannels;

  CUTLASS_DEVICE HeldRows(const Lines& lines, float eps) {
    with_access<Element, false>(lines.pixels, [&](auto access) {
      using Access = decltype(access);
      constexpr bool kHasRoom = kWidth <= (Access::kRun == 8 ? 384 : 128);  // to fetch all at once
      typename Access::Bits bits[2][kGroups];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; kHasRoom && i < 2 * kGroups; ++i) {
        bits[i / kGroups][i % kGroups] = Access::fetch(lines, i / kGroups, i % kGroups);
      }
      normalise<Access::kRun>(lines.pixels.width, eps, [&](int second, int group) {
        return Access::widen(kHasRoom ? bits[second][group] : Access::fetch(lines, second, group));
      });
    });
  }

  /// From a tile of planes in shared memory. `unscale(position)` gives two channels' factors.
  template <class Unscale>
  CUTLASS_DEVICE HeldRows(const char* tile, int width, float eps, Unscale unscale) {
    uint32_t bits[kWidth / 4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWidth / 4; i += 4) {
      auto* line = reinterpret_cast<const cute::uint128_t*>(tile + transposing_offset() + i * 512);
      cute::SM75_U16x8_LDSM_T::copy(*line, bits[i], bits[i + 1], bits[i + 2], bits[i + 3]);
    }
    normalise<kNaturalRun>(width, eps, [&](int second, int group) {
      Group values;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        int pair = 8 * group + 2 * i + second;
        float2 value = widen_pair<Element>(bits[pair]), factor = unscale(position_of(pair));
        values[2 * i] = value.x * factor.x, values[2 * i + 1] = value.y * factor.y;
      }
      return values;
    });
  }

  /// Has `change` rework one slab, whose number must be known at compile time.
  template <class Change>
  CUTLASS_DEVICE void rework(int slab, Change change) {
    Fragment values;
    uint32_t* pairs = pairs_ + slab * kPairs;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      float2 pair = widen_pair<Element>(pairs[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
    change(slab, values);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = round_pair<Element>(values[2 * i], values[2 * i + 1]);
    }
  }

  CUTLASS_DEVICE Fragment project(const Resident<Math>& weights, int step) {
    auto operands = [&](int i) { return cute::make_tuple(pairs_ + i * kPairs, step * kSlabs + i); };
    return weights.finish(weights.template multiply<kSlabs>(operands), step);
  }

 private:
  struct Moments {
    float count, mean, variance;
  };

  /// `read(second, group)` gives zeros past the width, which is a multiple of kRun.
  template <int kRun, class Read>
  CUTLASS_DEVICE void normalise(int width, float eps, Read read) {
    float piece_eps = kPieces == 1 ? eps : 1e-36f;
    CUTLASS_PRAGMA_UNROLL
    for (int second = 0; second < 2; ++second) {
      Moments pieces[kPieces] = {};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        // Without a branch around each piece, ptxas interleaves them all, and spills. The width is
        // even, so `second` changes nothing but to keep the two pixels' branches apart.
        int first = i * kPieceGroups;
        if (kWidth <= 128 || 32 * first + second < width) {
          pieces[i] = normalise_piece<kRun>(second, first, width, piece_eps, read);
        } else {
          CUTLASS_PRAGMA_UNROLL
          for (int j = 0; j < 4 * kPieceGroups; ++j) pairs_[8 * first + 2 * j + second] = 0;
        }
      }
      if constexpr (kPieces > 1) join(second, pieces, width, piece_eps, eps);
    }
  }

  template <int kRun, class Read>
  CUTLASS_DEVICE Moments normalise_piece(int second, int first, int width, float eps, Read read) {
    Group groups[kPieceGroups];
    float sums[4] = {}, squares[4] = {};
    auto total = [](float (&of)[4]) { return sum_over_lanes<4>(of[0] + of[1] + (of[2] + of[3])); };
    auto for_each_value = [&](auto body) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8 * kPieceGroups; ++i) body(groups[i / 8][i % 8], i);
    };
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPieceGroups; ++i) groups[i] = read(second, first + i);

    float count = min(width - 32 * first, 32 * kPieceGroups), share = __fdividef(1, count);
    for_each_value([&](float value, int i) { sums[i % 4] += value; });
    float sum = total(sums), mean = sum * share;
    mean += fmaf(-mean, count, sum) * share;  // so that a constant pixel centres to exactly zero
    int room = width - 32 * first - quad_lane() * kRun;
    for_each_value([&](float& value, int i) {
      value -= i / kRun * 4 * kRun < room ? mean : 0;
      squares[i % 4] += value * value;
    });
    float variance = total(squares) * share, scale = rsqrtf(variance + eps);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kPieceGroups; ++i) {
      const float* pair = &groups[i / 4][i % 4 * 2];
      pairs_[8 * first + 2 * i + second] = round_pair<Element>(pair[0] * scale, pair[1] * scale);
    }
    return {count, mean, variance};
  }

  /// Moves each piece from its own moments to the whole pixel's.
  CUTLASS_DEVICE void join(int second, const Moments (&pieces)[kPieces], int width, float piece_eps,
                           float eps) {
    float share = __fdividef(1, width), mean = pieces[0].mean, variance = 0;
    for (const Moments& piece : pieces) mean += (piece.mean - pieces[0].mean) * piece.count * share;
    for (const Moments& piece : pieces) {
      variance +=
          (piece.variance + (piece.mean - mean) * (piece.mean - mean)) * piece.count * share;
    }
    float scale = rsqrtf(variance + eps);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kGroups; ++i) {
      const Moments& piece = pieces[i / (4 * kPieceGroups)];
      float gain = __fdividef(scale, rsqrtf(piece.variance + piece_eps));
      float shift = piece.count > 0 ? (piece.mean - mean) * scale : 0;
      float2 pair = widen_pair<Element>(pairs_[2 * i + second]);
      pairs_[2 * i + second] = round_pair<Element>(pair.x * gain + shift, pair.y * gain + shift);
    }
  }

  uint32_t pairs_[kWidth / 4];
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
  static constexpr bool kIsStreamed = true;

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
      Fragment sums = weights.template multiply<kProducts>([&](int i) {
        return cute::make_tuple(terms[kProducts > 1 && i == 0].data(), first + (i == 1));
      });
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
