// A row of the query pass. It knows neither the softmax's totals nor delta until its last key, so
// it sums both terms of dS apart:
//
//   dq = scale * (sum(p dP k) - delta * sum(p k)) / sum(p)         delta = sum(p dP) / sum(p)
//
// Here those totals are of the rounded weights, so whatever the keys or the values have in common
// still cancels. The other passes get totals in fp32.
//
// p dP is rounded before delta is subtracted, which PyTorch does not do. So dP is taken about a
// centre, which follows delta as the mean does in Welford's method. In 32 bits it moves in each
// step. In 16, PyTorch rounds dP itself, so it is enough that it moves when a shift does.
#pragma once

#include "attention_grad/gains.cuh"
#include "pairwise/fragment.cuh"

namespace cudakern::attention_grad {

template <class Gpu>
class QueryRow {
  static constexpr bool kIsExact = Gpu::kIsExact;
  static constexpr bool kIsHalf = std::is_same_v<typename Gpu::Element, f16>;
  static constexpr bool kIsWide = sizeof(typename Gpu::Element) == 4;
  /// A shift starts this far above the highest logit, and rises when a thread's weights in one step
  /// add up to more than kLimit. In fp16, that keeps p dP about as small as dP.
  static constexpr float kHeadroom = kIsHalf ? 3 : 0, kLimit = kIsHalf ? 2 : 256;

 public:
  static constexpr Input kHeld = kQ, kOtherHeld = kDout, kStreamed = kK, kOtherStreamed = kV;
  static constexpr int kSecondSum = 0;
  struct alignas(16) Extra {
    char mask[kMaskTileBytes];
  };

  typename Gpu::Held held[2];
  typename Gpu::template Sums</*totals=*/!kIsExact> sums[2];

  static CUTLASS_DEVICE const Tiles& tiles(const Params& p) { return p.tiles; }

  static CUTLASS_DEVICE const void* extra_at(const Params& p, const Item& item, int row, int tile) {
    return p.gradient.is_masked() ? p.tiles.mask_at(item.batch, tile, row) : nullptr;
  }

  static CUTLASS_DEVICE int extra_offset() { return threadIdx.x % 4 * 32; }

  /// It is not used if there is no mask.
  static CUTLASS_DEVICE MaskWords load_extra(uint32_t extra, int half) {
    MaskWords mask;
    load_vector(mask, 0, extra + 16 * half);
    return mask;
  }

  CUTLASS_DEVICE void start(const Params& p, const Place& place) {
    RowSummary mask{INT_MAX, false};
    if (p.gradient.is_masked()) mask = *p.tiles.summary_at(place.item.batch, place.row);
    held[0] = Gpu::prepared({p, kQ, place}), held[1] = Gpu::prepared({p, kDout, place});
    // A hidden row must not depend on its q, which the keys past the last one would read.
    if (mask.steps == 0) held[0].fill(0);
    first_masked_ = __reduce_min_sync(~0u, mask.has_holes ? 0 : mask.steps);
    sums[0] = {}, sums[1] = {};
  }

  /// The weights are p dP and p. `grads` is dP.
  CUTLASS_DEVICE void weigh(Logits& logits, const Logits& grads, const MaskWords& mask, uint32_t,
                            int step, typename Gpu::Weights (&weights)[2]) {
    if (step >= first_masked_) apply_mask<kIsExact>(logits, mask);
    Logits powers;
    PerQuery added, added_products;
    bool needs_gains;
    auto round = [&] {
      Logits products = weighted(powers, grads);
      added_products = by_query(products), needs_gains = gains_.are_needed(products);
      weights[0] = Gpu::weights_of(products), weights[1] = Gpu::weights_of(powers);
    };
    // Where the registers allow it, the shifts are checked last, so all else overlaps.
    auto attempt = [&](bool is_raised) {
      added = exponentiate(logits, powers);
      if (!kIsWide && is_raised) move_centres(powers, added, grads);
      if constexpr (!Gpu::kIsPortable) round(), Gpu::keep(weights[0], weights[1]);
    };
    attempt(false);
    if (__builtin_expect(__any_sync(~0u, fmaxf(added[0], added[1]) > kLimit), false))
      raise_shifts(logits), attempt(true);
    if constexpr (kIsWide) move_centres(powers, added, grads);
    if constexpr (Gpu::kIsPortable) round();
    if (kIsHalf && __builtin_expect(__any_sync(~0u, needs_gains), false)) {
      if constexpr (!Gpu::kIsPortable) exponentiate(logits, powers);  // the registers are taken
      Logits products = weighted(powers, grads);
      gains_.apply(products, sums[0]), weights[0] = Gpu::weights_of(products);
    }
    for (int i : {0, 1}) totals_[i] += added[i], weighted_[i] += added_products[i];
  }

  CUTLASS_DEVICE void finish(const Params& p, const Place& place) const {
    // Above this, a masked key's weight is zero.
    constexpr float kLowest = kMaskedLogit * (kIsExact ? 1 : kLog2E) + 256;
    bool has_masked = first_masked_ < (p.gradient.keys + kStepKeys - 1) / kStepKeys,
         is_flagged = kIsExact;
    QueryStatistics& statistics = *p.statistics_at(place.item, place.row, place.tile);
    bool is_zeroed =
        p.gradient.lengths.data && p.tiles.summary_at(place.item.batch, place.row)->steps == 0;
    PerQuery deltas, scales;
    bool is_constant[2];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      float total = sum_over_lanes<4>(totals_[i]),
            delta = divide(sum_over_lanes<4>(weighted_[i]), total);
      float shift = kIsExact ? shifts_[i] : shifts_[i] + (__log2f(total) - Gpu::kWeightExponent);
      float factor =
          is_zeroed
              ? 0
              : divide(weight_of<kIsExact>(shift, shifts_[i]) * (1 << Gpu::kWeightExponent), total);
      is_constant[i] = has_masked && shifts_[i] <= kLowest;
      bool is_inside = place.has(p, kQ, place.position(i));
      is_flagged |= is_inside && (is_constant[i] || !(fabsf(factor - 1) <= 0x1p-13f));

      // Each lane of a quad writes one of the four.
      int field = threadIdx.x % 4;
      float own = field == 0                     ? shift
                  : field == 1                   ? centres_[i] + delta
                  : field == 3 && is_constant[i] ? 0
                                                 : factor;
      (&statistics.shifts)[field][QueryStatistics::index(own_position(i))] = is_inside ? own : 0;

      if constexpr (!kIsExact)
        total = Gpu::total_of(sums[1], i), delta = divide(Gpu::total_of(sums[0], i), total);
      deltas[i] = delta, scales[i] = divide(float(p.gradient.scale) * gains_.inverse(i), total);
    }
    auto* flags = reinterpret_cast<bool*>(p.flags_at(place.item, place.row) + place.tile);
    flags[warpgroup_thread() / 32] = __any_sync(~0u, is_flagged);

    store_gradient<Gpu>(p, kQ, p.gradient.dq, place, [&](int i, int pair) {
      float2 first = Gpu::pair_of(sums[0], i, pair), second = Gpu::pair_of(sums[1], i, pair);
      float2 found{(first.x - deltas[i] * second.x) * scales[i],
                   (first.y - deltas[i] * second.y) * scales[i]};
      return is_constant[i] ? float2{} : found;
    });
  }

 private:
  /// Nearly always the rounded quotient, without the call that `/` has for extreme divisors.
  static CUTLASS_DEVICE float divide(float value, float total) {
    float inverse = reciprocal(total), first = value * inverse;
    return fmaf(fmaf(-first, total, value), inverse, first);
  }

  static CUTLASS_DEVICE PerQuery by_query(const Logits& values) {
    PerQuery sums{values[0] + values[1], values[2] + values[3]};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 4; i < 16; ++i) sums[i / 2 % 2] += values[i];
    return sums;
  }

  CUTLASS_DEVICE PerQuery exponentiate(const Logits& logits, Logits& weights) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) weights[i] = weight_of<kIsExact>(logits[i], shifts_[i / 2 % 2]);
    return by_query(weights);
  }

  CUTLASS_DEVICE Logits weighted(const Logits& weights, Logits grads) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) {
      grads[i] = (grads[i] - centres_[i / 2 % 2]) * weights[i];
      // Two terms miss the last bit. Delta must miss it too, for what the keys share to cancel.
      if (kIsExact) grads[i] = __uint_as_float(__float_as_uint(grads[i]) & ~1u);
    }
    return grads;
  }

  /// Before the step's `weights`, whose sums are `own`, are added.
  CUTLASS_DEVICE void move_centres(const Logits& weights, PerQuery own, const Logits& grads) {
    PerQuery added = by_query(weighted(weights, grads)), moves;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      // The lanes' sums cancel. Shared out, they stay small, and so do their roundings.
      weighted_[i] = sum_over_lanes<4>(weighted_[i]) * 0.25f;
      float total = fmaxf(sum_over_lanes<4>(totals_[i] + own[i]), FLT_MIN);
      float centre = centres_[i] + sum_over_lanes<4>(weighted_[i] + added[i]) * reciprocal(total);
      moves[i] = centre - centres_[i], centres_[i] = centre;
      weighted_[i] -= moves[i] * totals_[i], moves[i] *= gains_[i];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < sums[0].size(); ++i) sums[0][i] -= moves[i / 2 % 2] * sums[1][i];
  }

  CUTLASS_DEVICE void raise_shifts(const Logits& logits) {
    PerQuery peaks{logits[0], logits[2]}, factors;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 1; i < 16; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], logits[i]);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      float higher = fmaxf(shifts_[i], max_over_lanes<4>(peaks[i]) + kHeadroom);
      factors[i] = weight_of<kIsExact>(shifts_[i], higher), shifts_[i] = higher;
      totals_[i] *= factors[i], weighted_[i] *= factors[i];
      if (factors[i] == 0) centres_[i] = 0;  // it was that of masked values, which may be huge
    }
    gains_.shrink(sums[0], factors), scale_by_query(sums[1], factors);
  }

  int first_masked_;  // the first step that may have a masked key
  PerQuery shifts_{-FLT_MAX, -FLT_MAX}, totals_{}, weighted_{}, centres_{};
  Gains<typename Gpu::Element> gains_;  // of sums[0]
};

}  // namespace cudakern::attention_grad
