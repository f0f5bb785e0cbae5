// A warp's backward pass through a LayerNorm, with the gradients of the norm's gains and shifts.
#pragma once

#include "pairwise/norm.cuh"

namespace cudakern::pairwise {

/// A group of each of a thread's two pairs.
using Groups = cute::array<Group, 2>;

template <int kWidth>
class NormGrad {
  static constexpr int kGroups = kWidth / 32;

 public:
  using Grad = cute::array<float, kWidth / 2>;

  /// `sums` is (warp, gains or shifts, position), or absent.
  CUTLASS_DEVICE NormGrad(NormTable table, const Address& sums) : table_(table), sums_(sums) {}

  CUTLASS_DEVICE void clear_sums() const {
    for (int i = 0; sums_.data && i < 2 * kGroups; ++i) own_sums()[32 * i] = 0;
  }

  /// The second pass. With g the gradient times the gains, u the normalised input and s its scale,
  /// the input's gradient is s * (g - mean(g) - u * mean(g * u)).
  struct Means {
    Normaliser normaliser;
    PerPair shifts, slopes;  // the two means, times -s

    CUTLASS_DEVICE Groups finish(const Grad& grad, int group, Groups input) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) {
        int second = i / 8;
        float& value = input[second][i % 8];
        value = grad[fragment_index(second, group, i % 8)] * normaliser.scales[second] +
                (normaliser(second, value) * slopes[second] + shifts[second]);
      }
      return input;
    }
  };

  /// The first pass, which multiplies `grad` by the gains. `read(group)` gives the norm's input.
  ///
  /// Both passes normalise that again, in fp32. The gradient may cancel along the channels, and a
  /// rounded copy would then leave only error.
  template <class Read>
  CUTLASS_DEVICE Means measure(Grad& grad, const Normaliser& normaliser, int width,
                               Read read) const {
    PerPair shifts{}, slopes{};
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      auto own = [&](int second, int i) -> float& {
        return grad[fragment_index(second, group, i)];
      };
      float columns[8];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) columns[i] = own(0, i) + own(1, i);
      add_to_sums(kWidth + 32 * group, columns);
      __syncwarp();  // otherwise the loads would start early, and spill
      Groups input = read(group);
      Group gains = table_.gains(group);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) {
        int second = i % 2, channel = i / 2;
        float normed = normaliser(second, input[second][channel]), &value = own(second, channel);
        columns[channel] = second ? columns[channel] + value * normed : value * normed;
        value *= gains[channel];
        shifts[second] += value, slopes[second] += value * normed;
      }
      add_to_sums(32 * group, columns);
    }
    __syncwarp();  // otherwise the input would stay in registers for the second pass
    for (int i : {0, 1}) {
      float factor = -normaliser.scales[i] * reciprocal(width);
      shifts[i] = sum_over_lanes<4>(shifts[i]) * factor;
      slopes[i] = sum_over_lanes<4>(slopes[i]) * factor;
    }
    return {normaliser, shifts, slopes};
  }

 private:
  CUTLASS_DEVICE float* own_sums() const {
    int warp = (blockIdx.x * blockDim.x + thread_index()) / 32;
    float* first = reinterpret_cast<float*>(sums_.data) + warp * 2 * kWidth + reduced_position();
    __builtin_assume(__isGlobal(first));
    return first;
  }

  CUTLASS_DEVICE void add_to_sums(int first, float (&columns)[8]) const {
    float sum = sum_over_quads(columns);
    if (sums_.data) accumulate(own_sums() + first, sum, false);
  }

  NormTable table_;
  const Address& sums_;
};

}  // namespace cudakern::pairwise
