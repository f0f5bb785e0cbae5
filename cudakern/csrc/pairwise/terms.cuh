// One slab as an A operand, whose product is added to its totals on the CUDA cores.
#pragma once

#include "pairwise/resident.cuh"

namespace cudakern::pairwise {

/// On average, truncation shrinks a slab's product of two terms by this. Unlike rounding errors,
/// that would add up through q, k and v.
template <class Math>
constexpr float kTruncationGain = Math::kTerms > 1 ? 1 + 0x1p-23f : 1;

/// For a stage whose gates the backward pass computes again with the matmul family, which does not
/// undo the truncation. Gradients that cancel would keep the difference between the two.
template <class Math>
struct Truncating : Math {};

template <class Math>
constexpr float kTruncationGain<Truncating<Math>> = 1;

template <class Math>
class Terms {
 public:
  Terms() = default;

  /// In fp16, the values must have been scaled to fit.
  CUTLASS_DEVICE explicit Terms(Fragment values) {
    CUTLASS_PRAGMA_UNROLL
    for (auto& term : terms_) take_term<typename Math::Element>(values, term);
  }

  /// Adds `unscales` times the product with the weights' terms from slab `first` on.
  /// `total(i)` is where value i of the fragment is summed.
  template <class Total>
  CUTLASS_DEVICE void multiply(const ResidentWeights<Math>& weights, int first, PerPair unscales,
                               Total total) {
    // Tensor cores truncate as they accumulate. So the small products come first, low * high and
    // high * low.
    constexpr int kProducts = 2 * Math::kTerms - 1;
    Fragment accumulator{};
    weights.template start<kProducts>(accumulator, [&](int i) {
      return cute::make_tuple(terms_[kProducts > 1 && i == 0].data(), first + (i == 1));
    });
    weights.wait(accumulator);
    unscales[0] *= kTruncationGain<Math>, unscales[1] *= kTruncationGain<Math>;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) total(i) += accumulator[i] * unscales[i / 2 % 2];
  }

 private:
  cute::array<uint32_t, kVec2s> terms_[Math::kTerms];
};

}  // namespace cudakern::pairwise
