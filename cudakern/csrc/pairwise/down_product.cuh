// A product whose K is hidden channels, which come a chunk of 64 at a time: the transition's second
// layer, or a backward pass through first layers. It has one chunk's A operand, and the totals.
//
// In fp16, each hidden channel has a scale from the weights. Each pair has one too, which falls
// whenever a value would not fit, and takes the sums so far with it.
#pragma once

#include "pairwise/held_rows.cuh"

namespace cudakern::pairwise {

/// A thread's share of 32 hidden channels: half of a fragment.
using Hidden = cute::array<float, kVec2s>;

CUTLASS_DEVICE const char* constants_in_memory(const Panel& panel, int step) {
  __builtin_assume(__isGlobal(panel.constants.data));
  return panel.constants.data + step * kConstantBytes;
}

/// kThreads is 0 if no rows are held meanwhile.
template <class Math, int kWidth, int kThreads>
class DownProduct {
  using Element = typename Math::Element;
  static constexpr int kVectors = kVec2s / 2;  // of four floats, in a fragment
  /// The widest rows leave too few registers for the first layer. So between chunks, this much of
  /// the first accumulator waits in shared memory.
  static constexpr int kParked = !is_wide(kWidth) || !kThreads ? 0
                                 : Math::Gpu::kIsPortable      ? 6
                                                               : kVectors;

 public:
  static constexpr int kSteps = kWidth / kStepColumns;
  using Parked = float4[cute::max(kParked * kThreads, 1)];

  CUTLASS_DEVICE DownProduct(const Panel& panel, float4* parked = nullptr)
      : panel_(panel), parked_(parked) {
    if (!Math::kIsScaled && panel.is_biased) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSteps; ++i) totals_[i] = biases(constants_in_memory(panel, i));
    }
    park();
  }

  /// Takes the first or second half of a chunk, whose scales are in `table`.
  CUTLASS_DEVICE void set(int half, Hidden values, const char* table) {
    if constexpr (Math::kIsScaled) fit(half, values, NormTable(table).gains(half));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s / 2; ++i) {
      packed_[half * kVec2s / 2 + i] = round_pair<Element>(values[2 * i], values[2 * i + 1]);
    }
  }

  /// The same from each pair's vector of bf16.
  CUTLASS_DEVICE void set(int half, const uint4& one, const uint4& other) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s / 2; ++i)
      packed_[half * kVec2s / 2 + i] = (&(i % 2 ? other : one).x)[i / 2];
  }

  /// Acquires the next piece.
  template <class Ring>
  CUTLASS_DEVICE void multiply(const Ring& ring) {
    multiply(ring.weights, ring.acquire());
  }

  CUTLASS_DEVICE void multiply(const ResidentWeights<Math>& weights, int stage) {
    unpark();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps; ++i) Math::Gpu::pin(totals_[i]);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      weights.template start<1>(
          totals_[i], [&](int) { return cute::make_tuple(&packed_[0], stage * kSteps + i); });
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps; ++i) weights.wait(totals_[i]);
    park();
  }

  CUTLASS_DEVICE Fragment result(int step) {
    if (step == 0) unpark();
    Fragment values = totals_[step];
    if constexpr (Math::kIsScaled) {
      unscale(constants_in_memory(panel_, step), values,
              {reciprocal(scales_[0]), reciprocal(scales_[1])});
    }
    return values;
  }

 private:
  static constexpr float kLimit = 0x1p15f;
  static constexpr int kExponentAfterFall = 10;  // later values may be 16 times as large

  CUTLASS_DEVICE float4& parked(int i) const { return parked_[i * kThreads + thread_index()]; }
  CUTLASS_DEVICE float4& held(int i) {
    return reinterpret_cast<float4&>(totals_[i / kVectors][i % kVectors * 4]);
  }

  CUTLASS_DEVICE void park() {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kParked; ++i) parked(i) = held(i);
  }

  CUTLASS_DEVICE void unpark() {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kParked; ++i) held(i) = parked(i);
  }

  CUTLASS_DEVICE void fit(int half, Hidden& values, const Group& channel_scales) {
    PerPair peaks{};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) {
      values[i] *= channel_scales[i / 4 * 2 + i % 2];
      peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(values[i]));
    }
    bool overflows = fmaxf(peaks[0] * scales_[0], peaks[1] * scales_[1]) >= kLimit;
    if (__builtin_expect(__any_sync(~0u, overflows), false)) lower_scales(half, peaks);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s; ++i) values[i] *= scales_[i / 2 % 2];
  }

  CUTLASS_DEVICE void lower_scales(int half, PerPair peaks) {
    PerPair ratios;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      float peak = max_over_lanes<4>(peaks[i]), old = scales_[i];
      scales_[i] = peak * old >= kLimit ? Scale(peak, kExponentAfterFall).factor : old;
      ratios[i] = scales_[i] * reciprocal(old);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps * kVectors; ++i) {
      float4& sums = i < kParked ? parked(i) : held(i);
      sums = {sums.x * ratios[0], sums.y * ratios[0], sums.z * ratios[1], sums.w * ratios[1]};
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < half * kVec2s / 2; ++i) {
      float2 vec2 = widen_pair<Element>(packed_[i]);
      packed_[i] = round_pair<Element>(vec2.x * ratios[i % 2], vec2.y * ratios[i % 2]);
    }
  }

  const Panel& panel_;
  float4* parked_;
  alignas(16) Slabs<kSteps> totals_{};
  uint32_t packed_[kVec2s];
  PerPair scales_{0x1p126f, 0x1p126f};
};

}  // namespace cudakern::pairwise
