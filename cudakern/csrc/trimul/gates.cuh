// The last gate, for emit: recomputed from x, or read back from where project left it.
//
// Recomputing moves the fewest bytes while a pixel of x is no larger than two of its gates. Storing
// spares emit both x and the gate's weights, which suits wide or fp32 inputs, and small calls.
#pragma once

#include "trimul/lines.cuh"
#include "trimul/resident.cuh"

namespace cudakern::trimul {

/// A step's gates, as precise as the arithmetic needs them.
template <class Math>
struct Gates {
  using Access = Vectors<std::conditional_t<Math::kTerms == 2, float, typename Math::Element>>;
  static constexpr int kVectors = 2 * kPairs / Access::kRun;

  uint4 vectors[kVectors];

  static CUTLASS_DEVICE Gates of(Fragment sums) {
    typename Math::Factor factor(Math::kIsScaled ? kGateScale : 1);
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : sums) sum = Math::sigmoid(sum, factor);
    Gates gates;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVectors; ++i) gates.vectors[i] = Access::narrow(&sums[i * Access::kRun]);
    return gates;
  }

  CUTLASS_DEVICE float2 operator[](int pair) const {
    Group group = Access::widen(reinterpret_cast<const typename Access::Bits*>(vectors)[pair / 4]);
    return {group[pair % 4 * 2], group[pair % 4 * 2 + 1]};
  }
};

/// Both stages walk the same tiles, so each thread simply keeps its own vectors.
template <class Math>
class StoredGates {
  static constexpr int kVectors = Gates<Math>::kVectors;
  static constexpr int kStepVectors = kVectors * kWarpgroupThreads;

 public:
  template <class Params>
  CUTLASS_DEVICE StoredGates(const Params& params, int64_t tile)
      : first_(reinterpret_cast<uint4*>(params.gates.data) +
               tile * params.gate_steps * kStepVectors + thread_index() % kWarpgroupThreads) {}

  CUTLASS_DEVICE void store(int step, const Gates<Math>& gates) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVectors; ++i) *at(step, i) = gates.vectors[i];
  }

  CUTLASS_DEVICE Gates<Math> operator[](int step) const {
    Gates<Math> gates;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVectors; ++i) gates.vectors[i] = *at(step, i);
    return gates;
  }

 private:
  CUTLASS_DEVICE uint4* at(int step, int vector) const {
    __builtin_assume(__isGlobal(first_));
    return first_ + step * kStepVectors + vector * kWarpgroupThreads;
  }

  uint4* first_;
};

/// All of a tile's gates at once, so that x has left the registers before t enters them.
template <class Math, int kSteps>
class RecomputedGates {
 public:
  template <class Rows>
  CUTLASS_DEVICE RecomputedGates(Rows& rows, const Resident<Math>& weights) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      if (i == 0 || i < weights.share.count) steps_[i] = Gates<Math>::of(rows.project(weights, i));
    }
  }

  /// The step's number must be known at compile time.
  CUTLASS_DEVICE const Gates<Math>& operator[](int step) const { return steps_[step]; }

 private:
  Gates<Math> steps_[kSteps] = {};
};

}  // namespace cudakern::trimul
