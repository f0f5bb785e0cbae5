// A tile's pairs after their LayerNorm, kept in registers as the A operand of the projections.
#pragma once

#include "pairwise/norm.cuh"
#include "pairwise/resident.cuh"

namespace cudakern::pairwise {

/// Rows this wide leave few free registers while they are in fp32.
constexpr bool is_wide(int width) { return width >= 256; }

template <class Math, int kWidth>
class HeldRows {
  using Element = typename Math::Element;
  static_assert(Math::kTerms == 1, "two terms are streamed");
  static_assert(kWidth % kSlabChannels == 0, "slabs are whole");

 public:
  static constexpr int kSlabs = kWidth / kSlabChannels;

  HeldRows() = default;

  /// Loads and normalises x. `overlapped(access)` runs while the loads are in flight, and must wait
  /// for the weights' table.
  template <class Overlapped>
  static CUTLASS_DEVICE HeldRows of(const PairPointers& pointers, float eps,
                                    const ResidentWeights<Math>& weights, Overlapped overlapped) {
    Slabs<kSlabs> slabs;
    with_access<Element, false>(pointers.pairs, [&](auto access) {
      slabs = load_slabs<kSlabs>(access, pointers, overlapped);
    });
    bool may_be_small = normalise<!is_wide(kWidth)>(slabs, pointers.pairs, eps).has_tiny_variance;
    return {slabs, may_be_small, NormTable(weights.table()), NoOp{}};
  }

  /// `after(slab, values)` may modify each slab of the norm's result. The result is within fp16's
  /// range without scaling, unless it `may_be_small`.
  template <class Table, class After>
  CUTLASS_DEVICE HeldRows(Slabs<kSlabs>& normed, bool may_be_small, Table norm, After after) {
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      norm.template apply<is_wide(kWidth) && !Math::kIsScaled>(slab, normed[slab]),
          after(slab, normed[slab]);
    }
    // Wide rows have no registers to spare for a conditional, so they are always scaled.
    bool is_fitted = is_wide(kWidth) || __builtin_expect(__any_sync(~0u, may_be_small), false);
    unscales_ = Math::kIsScaled && is_fitted ? fit_to_fp16(normed) : PerPair{1, 1};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSlabs * kVec2s; ++i) {
      const float* vec2 = &normed[i / kVec2s][i % kVec2s * 2];
      packed_[i] = round_pair<Element>(vec2[0], vec2[1]);
    }
  }

  /// Calls `overlapped` while the tensor cores finish.
  template <class Overlapped = NoOp>
  CUTLASS_DEVICE Fragment project(const ResidentWeights<Math>& weights, int step,
                                  Overlapped overlapped = {}) {
    Fragment accumulator = weights.with_initial_accumulator(step, [&](Fragment accumulator) {
      weights.template start<kSlabs>(accumulator, [&](int i) {
        return cute::make_tuple(packed_ + i * kVec2s, step * kSlabs + i);
      });
      overlapped();
      weights.wait(accumulator);
      return accumulator;
    });
    weights.finish(step, accumulator, unscales_);
    return accumulator;
  }

 private:
  uint32_t packed_[kWidth / 4];
  PerPair unscales_;
};

}  // namespace cudakern::pairwise
