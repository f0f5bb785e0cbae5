// A row of the key pass. Its logits are transposed: a thread has two keys, and eight queries in
// each step.
//
// Unless the row is flagged, a masked key's sums are dropped at the end, so the loop ignores the
// mask.
#pragma once

#include "attention_grad/gains.cuh"

namespace cudakern::attention_grad {

template <class Gpu>
class KeyRow {
  static constexpr bool kIsExact = Gpu::kIsExact;

 public:
  static constexpr Input kHeld = kK, kOtherHeld = kV, kStreamed = kQ, kOtherStreamed = kDout;
  static constexpr int kSecondSum = 1;
  struct alignas(16) Extra : QueryStatistics {};
  /// Two neighbouring statistics of a thread's eight queries.
  using Columns = cute::array<float, 16>;

  typename Gpu::Held held[2];
  typename Gpu::template Sums</*totals=*/false> sums[2];  // dk and dv

  static CUTLASS_DEVICE const Tiles& tiles(const Params& p) { return p.transposed; }

  static CUTLASS_DEVICE const void* extra_at(const Params& p, const Item& item, int row, int tile) {
    return p.statistics_at(item, row, tile);
  }

  static CUTLASS_DEVICE int extra_offset() { return threadIdx.x % 4 * 8 * sizeof(float); }

  static CUTLASS_DEVICE Columns load_extra(uint32_t first, int half) {
    Columns columns;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      load_vector(columns, i, first + 4 * (i / 2 * kTileQueries + half * kStepKeys + i % 2 * 4));
    }
    return columns;
  }

  CUTLASS_DEVICE void start(const Params& p, const Place& place) {
    held[0] = Gpu::prepared({p, kK, place}), held[1] = Gpu::prepared({p, kV, place});
    for (int i : {0, 1}) is_masked_[i] = false;
    if (p.gradient.is_masked()) {
      int tile = min(place.tile, p.tiles.key_tiles - 1);
      auto* mask =
          reinterpret_cast<const uint16_t*>(p.tiles.mask_at(place.item.batch, tile, place.row));
      for (int i : {0, 1}) is_masked_[i] = !mask[mask_index(own_position(i))];
    }
    for (int i : {0, 1}) kept_[i] = is_masked_[i] || place.row >= p.gradient.rows ? 0 : ~0u;
    uint32_t flags = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < p.tiles.query_tiles; first += 32) {
      flags |= p.flags_at(place.item,
                          place.row)[min(first + int(threadIdx.x % 32), p.tiles.query_tiles - 1)];
    }
    is_flagged_ = kIsExact || __any_sync(~0u, flags);
    sums[0] = {}, sums[1] = {};
  }

  /// The weights are dS and P. `grads` is dP.
  CUTLASS_DEVICE void weigh(Logits& logits, Logits& grads, const Columns& usual, uint32_t extra,
                            int step, typename Gpu::Weights (&weights)[2]) {
    bool needs_gains;
    auto round = [&] {
      needs_gains = gains_.are_needed(grads);
      weights[0] = Gpu::weights_of(grads), weights[1] = Gpu::weights_of(logits);
    };
    if (__builtin_expect(is_flagged_, kIsExact)) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (is_masked_[i / 2 % 2]) logits[i] = kMaskedLogit * (kIsExact ? 1 : kLog2E);
      }
      differentiate(logits, grads, usual);
      Columns factors = load_extra(extra + offsetof(QueryStatistics, factors), step % 2);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i)
        logits[i] *= factors[column(i)], grads[i] *= factors[8 + column(i)];
      round();
    } else {
      differentiate(logits, grads, usual);
      round();
      if constexpr (!Gpu::kIsPortable) Gpu::keep(weights[0], weights[1]);
    }
    if (gains_.kAreUsed && __builtin_expect(__any_sync(~0u, needs_gains), false))
      gains_.apply(grads, sums[0]), weights[0] = Gpu::weights_of(grads);
  }

  /// The rounded dS, with zeros for the masked keys, and for a row that is padding.
  CUTLASS_DEVICE typename Gpu::Weights without_masked(typename Gpu::Weights& grads) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < grads.size(); ++i) grads[i] &= kept_[i % 2];
    return grads;
  }

  CUTLASS_DEVICE void finish(const Params& p, const Place& place) const {
    constexpr float kUnscale = 1.f / (1 << Gpu::kWeightExponent);
    float scale = p.gradient.scale * kUnscale;
    store_gradient<Gpu>(p, kK, p.gradient.dk, place, [&](int i, int pair) {
      float2 own = Gpu::pair_of(sums[0], i, pair);
      float factor = scale * gains_.inverse(i);
      return is_masked_[i] ? float2{} : float2{own.x * factor, own.y * factor};
    });
    store_gradient<Gpu>(p, kV, p.gradient.dv, place, [&](int i, int pair) {
      float2 own = Gpu::pair_of(sums[1], i, pair);
      return is_masked_[i] && !is_flagged_ ? float2{} : float2{own.x * kUnscale, own.y * kUnscale};
    });
  }

 private:
  static CUTLASS_DEVICE constexpr int column(int i) { return i / 4 * 2 + i % 2; }

  /// A key's place in a tile of the packed mask.
  static CUTLASS_DEVICE int mask_index(unsigned key) {
    return key % 8 / 2 * 16 + key / 8 * 2 + key % 2;
  }

  static CUTLASS_DEVICE void differentiate(Logits& logits, Logits& grads, const Columns& usual) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) {
      logits[i] = weight_of<kIsExact>(logits[i], usual[column(i)]);
      grads[i] = (grads[i] - usual[8 + column(i)]) * logits[i];
    }
  }

  bool is_masked_[2], is_flagged_;
  uint32_t kept_[2];
  Gains<typename Gpu::Element> gains_;  // of sums[0]
};

}  // namespace cudakern::attention_grad
