// Stores the output stage's gate in the project stage, and loads it in the output stage.
//
// Recomputing the gate moves the fewest bytes as long as a pair's x is at most twice the size of
// its gates. Storing it saves the output stage from reading x and the gate's weights, which suits
// wide or fp32 inputs, and small calls.
#pragma once

#include "pairwise/fragment_io.cuh"
#include "pairwise/resident.cuh"
#include "trimul/params.hpp"

namespace cudakern::trimul {

/// A tile's gates in the workspace, where each thread reads back the vectors that it wrote. They
/// are in the operands' 16-bit type, or in fp32 where PyTorch keeps them in fp32.
template <class Math>
class Gates {
  using Narrow = Vectors<typename Math::Element>;
  static constexpr int kNarrowVectors = 2 * kVec2s / Narrow::kRun;

 public:
  /// A step's gates, whose loads may still be in flight.
  struct Step {
    uint4 vectors[(Math::kIsScaled ? 2 : 1) * kNarrowVectors];
  };

  /// Both stages number the tiles alike.
  CUTLASS_DEVICE Gates(const StoredGate& gate, int64_t tile)
      : is_wide_(Math::kTerms == 2 || (Math::kIsScaled && !gate.is_narrow)),
        first_(reinterpret_cast<uint4*>(gate.stored.data) + thread_index() % kWarpgroupThreads +
               tile * gate.steps * (kNarrowVectors * kWarpgroupThreads << is_wide_)) {
    __builtin_assume(__isGlobal(first_));
  }

  CUTLASS_DEVICE void store(int step, Fragment accumulator) const {
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulator) sum = sigmoid<Math::kTerms>(sum);
    with_type([&](auto access) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kVec2s / access.kRun; ++i) {
        *at(step, i) = access.narrow(&accumulator[i * access.kRun]);
      }
    });
  }

  CUTLASS_DEVICE Step fetch(int step) const {
    Step gates{};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < sizeof(Step) / sizeof(uint4); ++i) {
      if (i < kNarrowVectors || is_wide_) gates.vectors[i] = *at(step, i);
    }
    return gates;
  }

  CUTLASS_DEVICE void apply(const Step& gates, Fragment& values) const {
    with_type([&](auto access) {
      auto* groups = reinterpret_cast<const typename decltype(access)::Bits*>(gates.vectors);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kVec2s; ++i) values[i] *= access.widen(groups[i / 8])[i % 8];
    });
  }

 private:
  template <class Body>
  CUTLASS_DEVICE void with_type(Body body) const {
    if constexpr (Math::kIsScaled) {
      if (is_wide_) return body(Vectors<float>{});
    }
    body(Narrow{});
  }

  CUTLASS_DEVICE uint4* at(int step, int vector) const {
    return first_ + (step * (kNarrowVectors << is_wide_) + vector) * kWarpgroupThreads;
  }

  bool is_wide_;
  uint4* first_;
};

}  // namespace cudakern::trimul
