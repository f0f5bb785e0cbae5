// The last gate, for emit: recomputed from x, or read back from where project left it.
//
// Recomputing moves the fewest bytes while a pixel of x is no larger than two of its gates. Storing
// spares emit both x and the gate's weights, which suits wide or fp32 inputs.
#pragma once

#include "trimul/rows.cuh"

namespace cudakern::trimul {

template <class Math>
CUTLASS_DEVICE Fragment sigmoid(Fragment values) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2 * kPairs; ++i) values[i] = Math::sigmoid(values[i]);
  return values;
}

/// Both stages walk the same tiles, so each thread simply keeps its own fragments.
template <class Math>
class StoredGates {
  using Access = Vectors<std::conditional_t<Math::kTerms == 2, float, typename Math::Element>>;
  static constexpr int kVectors = 2 * kPairs / Access::kRun;
  static constexpr int kStepVectors = kVectors * kWarpgroupThreads;

 public:
  using Fetched = cute::array<typename Access::Bits, 4>;

  template <class Params>
  CUTLASS_DEVICE StoredGates(const Params& params, int tile)
      : first_(of_tile(params, tile) + threadIdx.x % kWarpgroupThreads) {}

  static CUTLASS_DEVICE void prefetch(const EmitParams& params, int tile, Share share) {
    prefetch_bytes(reinterpret_cast<char*>(of_tile(params, tile) + share.first * kStepVectors),
                   share.count * kStepVectors * sizeof(uint4));
  }

  CUTLASS_DEVICE void store(int step, const Fragment& values) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVectors; ++i) *at(step, i) = Access::narrow(&values[i * Access::kRun]);
  }

  CUTLASS_DEVICE Fetched fetch(int step) const {
    Fetched fetched;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVectors; ++i) fetched[i / Math::kTerms][i % Math::kTerms] = *at(step, i);
    return fetched;
  }

  static CUTLASS_DEVICE void apply(const Fetched& fetched, Fragment& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) values[i] *= Access::widen(fetched[i / 8])[i % 8];
  }

 private:
  template <class Params>
  static CUTLASS_DEVICE uint4* of_tile(const Params& params, int64_t tile) {
    return reinterpret_cast<uint4*>(params.gates.data) + tile * params.gate_steps * kStepVectors;
  }

  CUTLASS_DEVICE uint4* at(int step, int vector) const {
    __builtin_assume(__isGlobal(first_));
    return first_ + step * kStepVectors + vector * kWarpgroupThreads;
  }

  uint4* first_;
};

template <class Math, int kWidth>
class RecomputedGates {
 public:
  CUTLASS_DEVICE RecomputedGates(const Lines& x, float eps, const Resident<Math>& weights)
      : rows_(x, eps), weights_(weights) {}

  CUTLASS_DEVICE Fragment fetch(int step) {
    return sigmoid<Math>(rows_.project(weights_, step - weights_.share.first));
  }

  static CUTLASS_DEVICE void apply(const Fragment& fetched, Fragment& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) values[i] *= fetched[i];
  }

 private:
  HeldRows<Math, kWidth> rows_;
  const Resident<Math>& weights_;
};

}  // namespace cudakern::trimul
