// The softmax of one step, in registers. Logits are times log2(e), unless `kIsNatural`.
#pragma once

#include <cfloat>

#include "attention/tiles.hpp"
#include "core/activation.cuh"
#include "core/driver.hpp"
#include "cute/container/array.hpp"
#include "pairwise/access.cuh"

namespace cudakern::attention {

/// A thread's share of 16 queries by a step's keys. Value i belongs to query i / 2 % 2.
using Logits = cute::array<float, 16>;
using PerQuery = cute::array<float, 2>;
/// A thread's eight keys in a step of the packed mask.
using MaskWords = cute::array<uint32_t, 4>;

template <class Values>
CUTLASS_DEVICE void load_vector(Values& values, int vector, uint32_t address) {
  auto* words = reinterpret_cast<uint32_t*>(values.data()) + 4 * vector;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

/// `address` is that of this thread's first vector, in a step of a tile in shared memory.
CUTLASS_DEVICE Logits load_bias(uint32_t address) {
  Logits bias;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 4; ++i)
    load_vector(bias, i, address + i * kWarpgroupThreads * sizeof(float4));
  return bias;
}

CUTLASS_DEVICE void add_bias(Logits& products, float factor, const Logits& bias) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 16; ++i) products[i] = products[i] * factor + bias[i];
}

template <bool kIsNatural = false>
CUTLASS_DEVICE void apply_mask(Logits& logits, const MaskWords& mask) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 16; ++i) {
    if (!(mask[i / 4] >> i % 2 * 31 & 1)) logits[i] = kMaskedLogit * (kIsNatural ? 1 : kLog2E);
  }
}

/// What is subtracted from two queries' logits. It trails their running maximum by at most kSlack,
/// so that the sums so far are seldom rescaled.
template <bool kIsNatural = false>
class Shifts {
 public:
  /// If a shift must rise, calls `rescale` with a factor for each query. A whole warp calls this.
  template <class Rescale>
  CUTLASS_DEVICE void cover(const Logits& logits, Rescale rescale) {
    PerQuery peaks{logits[0], logits[2]};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 1; i < 16; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], logits[i]);
    bool rises = fmaxf(peaks[0] - shifts_[0], peaks[1] - shifts_[1]) > kSlack;
    if (__builtin_expect(!__any_sync(~0u, rises), true)) return;
    PerQuery factors;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      float higher = fmaxf(shifts_[i], max_over_lanes<4>(peaks[i]));
      factors[i] = fast_exp2(as_power(shifts_[i] - higher)), shifts_[i] = higher;
    }
    rescale(factors);
  }

  /// Leaves powers of two.
  CUTLASS_DEVICE void subtract_from(Logits& logits) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) logits[i] = as_power(logits[i] - shifts_[i / 2 % 2]);
  }

 private:
  static constexpr float kSlack = 8;

  static CUTLASS_DEVICE float as_power(float logit) { return kIsNatural ? logit * kLog2E : logit; }

  PerQuery shifts_{-FLT_MAX, -FLT_MAX};
};

CUTLASS_DEVICE void exponentiate(Logits& logits) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 16; ++i) logits[i] = fast_exp2(logits[i]);
}

template <size_t kCount>
CUTLASS_DEVICE void scale_by_query(cute::array<float, kCount>& sums, PerQuery factors) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factors[i / 2 % 2];
}

}  // namespace cudakern::attention
