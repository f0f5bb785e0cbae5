// Keeps dS within fp16's range, which it leaves long before the gradients do.
//
// Where it would overflow, a position's weights and their sums are multiplied by a gain below 1,
// which the result's scale takes out again. In the other formats the gains are 1, at no cost.
#pragma once

#include "attention_grad/held.cuh"
#include "core/pairs.cuh"

namespace cudakern::attention_grad {

template <class Element>
class Gains {
 public:
  static constexpr bool kAreUsed = std::is_same_v<Element, f16>;

  CUTLASS_DEVICE float operator[](int second) const { return kAreUsed ? gains_[second] : 1; }
  CUTLASS_DEVICE float inverse(int second) const {
    return kAreUsed ? reciprocal(gains_[second]) : 1;
  }

  /// Whether this thread's weights need apply(), which the warp's threads must call together.
  CUTLASS_DEVICE bool are_needed(const Logits& weights) const {
    if constexpr (!kAreUsed) return false;
    __half2 peaks{};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += 2) {
      uint32_t pair = round_pair<f16>(weights[i], weights[i + 1]);
      peaks = __hmax2(peaks, __habs2(reinterpret_cast<const __half2&>(pair)));
    }
    return __hisinf(__hmax(peaks.x, peaks.y)) || fminf(gains_[0], gains_[1]) < 1;
  }

  /// Lowers the gains until the weights fit, and the sums so far with them.
  template <class Sums>
  CUTLASS_DEVICE void apply(Logits& weights, Sums& sums) {
    PerQuery peaks{}, factors;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(weights[i]));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i)
      factors[i] = move(i, fminf(gains_[i], 0x1p15f * reciprocal(max_over_lanes<4>(peaks[i]))));
    scale_by_query(sums, factors), scale_by_query(weights, gains_);
  }

  /// Multiplies the sums by factors of at most 1. The gains rise again by as much.
  template <class Sums>
  CUTLASS_DEVICE void shrink(Sums& sums, PerQuery factors) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kAreUsed; ++i)
      factors[i] *= move(i, fminf(1, gains_[i] * reciprocal(factors[i])));
    scale_by_query(sums, factors);
  }

 private:
  /// Gives the new gain over the old.
  CUTLASS_DEVICE float move(int second, float gain) {
    float ratio = gain == gains_[second] ? 1 : gain * inverse(second);
    return gains_[second] = gain, ratio;
  }

  PerQuery gains_{1, 1};
};

}  // namespace cudakern::attention_grad
