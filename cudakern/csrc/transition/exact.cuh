// The transition's two layers in exact fp32, where each operand is two fp16 terms. They have the
// members of HeldRows and DownProduct.
//
// A piece of the weights is then one slab. Each layer takes as many pieces as x has slabs, and
// leaves the last one for its caller to release.
#pragma once

#include "pairwise/down_product.cuh"
#include "pairwise/terms.cuh"

namespace cudakern::transition {

using namespace pairwise;

template <class Math, int kWidth>
class ExactRows {
  static constexpr int kSlabs = kWidth / kSlabChannels;

 public:
  static CUTLASS_DEVICE ExactRows of(const PairPointers& x, float eps,
                                     const ResidentWeights<Math>& weights, NoOp) {
    Slabs<kSlabs> slabs = load_slabs<kSlabs>(Vectors<float>{}, x);
    normalise(slabs, x.pairs, eps);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSlabs; ++i) NormTable(weights.table_in_memory()).apply(i, slabs[i]);
    ExactRows rows;
    rows.unscales_ = fit_to_fp16(slabs);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSlabs; ++i) rows.slabs_[i] = Terms<Math>(slabs[i]);
    return rows;
  }

  template <class Ring>
  CUTLASS_DEVICE Fragment project(Ring& ring) {
    Fragment totals{};
    int stage;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSlabs; ++i) {
      if (i > 0) ring.release();
      stage = ring.acquire();
      slabs_[i].multiply(ring.weights, 2 * stage, unscales_,
                         [&](int j) -> float& { return totals[j]; });
    }
    ring.weights.finish(stage, totals);
    return totals;
  }

 private:
  Terms<Math> slabs_[kSlabs];
  PerPair unscales_;
};

template <class Math, int kWidth, int kThreads>
class ExactDownProduct {
  /// The widest rows take the registers, so their totals are in shared memory.
  static constexpr bool kIsParked = is_wide(kWidth);

 public:
  static constexpr int kSteps = kWidth / kStepColumns;
  using Parked = float4[kIsParked ? kWidth / 8 * kThreads : 1];

  CUTLASS_DEVICE ExactDownProduct(const Panel& panel, Parked& parked)
      : panel_(panel), parked_(parked + thread_index()) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps * 2 * kVec2s; ++i) total(i / (2 * kVec2s), i % (2 * kVec2s)) = 0;
  }

  CUTLASS_DEVICE void set(int half, const Hidden& values, const char* table) {
    Group channel_scales = NormTable(table).gains(half);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      hidden_[0][half * kVec2s + i] = values[i] * channel_scales[i / 4 * 2 + i % 2];
    }
  }

  template <class Ring>
  CUTLASS_DEVICE void multiply(Ring& ring) {
    PerPair unscales = fit_to_fp16(hidden_);
    Terms<Math> terms(hidden_[0]);
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step > 0) ring.release();
      terms.multiply(ring.weights, 2 * ring.acquire(), unscales,
                     [&](int i) -> float& { return total(step, i); });
    }
  }

  CUTLASS_DEVICE Fragment result(int step) {
    Fragment values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) values[i] = total(step, i);
    unscale(constants_in_memory(panel_, step), values, {1, 1});
    return values;
  }

 private:
  CUTLASS_DEVICE float& total(int step, int i) {
    return kIsParked ? (&parked_[(step * kVec2s / 2 + i / 4) * kThreads].x)[i % 4] : held_[step][i];
  }

  const Panel& panel_;
  float4* parked_;
  Slabs<kSteps> held_;
  Slabs<1> hidden_;
};

}  // namespace cudakern::transition
