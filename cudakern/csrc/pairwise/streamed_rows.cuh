// A tile's pairs after their LayerNorm, as the A operand of the projections. Only their moments
// are kept, and they are read again for each step, so they may have any width.
#pragma once

#include "pairwise/norm.cuh"
#include "pairwise/terms.cuh"

namespace cudakern::pairwise {

/// `Before` may modify each slab as it is read, and `After` each slab of the norm's result.
template <class Math, class Before = NoOp, class After = NoOp>
class StreamedRows {
  using Element = typename Math::Element;

 public:
  /// As for HeldRows.
  template <class Overlapped>
  static CUTLASS_DEVICE StreamedRows of(const PairPointers& pointers, float eps,
                                        const ResidentWeights<Math>& weights,
                                        Overlapped overlapped) {
    StreamedRows rows(pointers, eps, NormTable(weights.table_in_memory()), {}, {});
    overlapped(NoOp{});
    return rows;
  }

  CUTLASS_DEVICE StreamedRows(const PairPointers& pointers, float eps, NormTable norm,
                              Before before, After after)
      : pointers_(pointers), norm_(norm), before_(before), after_(after) {
    // The moments are taken about the first slab's mean, which keeps the variance accurate.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int pass = 0; pass < 2; ++pass) {
      int width = pass == 0 ? min(pointers.pairs.width, kSlabChannels) : pointers.pairs.width;
      PairMoments moments;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int slab = 0; slab * kSlabChannels < width; ++slab) moments.add(deviations(slab));
      moments.finish(width);
      if (pass == 0) centres_ = moments.means();
      normaliser_ = moments.normaliser(eps);
    }
  }

  template <class Overlapped = NoOp>
  CUTLASS_DEVICE Fragment project(const ResidentWeights<Math>& weights, int step,
                                  Overlapped overlapped = {}) const {
    overlapped();
    Fragment totals = weights.with_initial_accumulator(step, [](Fragment first) { return first; });
    CUTLASS_PRAGMA_NO_UNROLL
    for (int slab = 0; slab * kSlabChannels < pointers_.pairs.width; ++slab) {
      Slabs<1> values{deviations(slab)};
      normaliser_(values[0]), norm_.apply(slab, values[0]), after_(slab, values[0]);
      PerPair unscales = Math::kIsScaled ? fit_to_fp16(values) : PerPair{1, 1};
      Terms<Math>(values[0]).multiply(weights, weights.slab_of(step) + slab * Math::kTerms,
                                      unscales, [&](int i) -> float& { return totals[i]; });
    }
    weights.finish(step, totals);
    return totals;
  }

 private:
  /// Zero past the width.
  CUTLASS_DEVICE Fragment deviations(int slab) const {
    Fragment values;
    with_access<Element, true>(
        pointers_.pairs, [&](auto access) { values = load_fragment(access, pointers_, slab); });
    before_(slab, values);
    centre(values, slab, pointers_.pairs, centres_);
    return values;
  }

  PairPointers pointers_;
  NormTable norm_;
  Before before_;
  After after_;
  PerPair centres_{};
  Normaliser normaliser_;
};

}  // namespace cudakern::pairwise
