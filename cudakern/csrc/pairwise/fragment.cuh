// A warpgroup's tile of 64 pairs by 64 channels in registers, and the arithmetic on it.
//
// A thread has two pairs, lane / 4 and lane / 4 + 8 of its warp's, and 2 positions in every 8 of
// each. Two values at adjacent positions are a vec2, which is `packed` once it is rounded into one
// register. Vec2 i belongs to pair i % 2, at position 8 * (i / 2) + 2 * (lane % 4). That is the
// layout of both the accumulator and the A operand, in wgmma and in mma.sync.
#pragma once

#include "core/driver.hpp"
#include "core/pairs.cuh"
#include "cute/tensor.hpp"
#include "cutlass/numeric_conversion.h"
#include "pairwise/access.cuh"
#include "pairwise/panel.hpp"

namespace cudakern::pairwise {

constexpr int kVec2s = 16;

using Fragment = cute::array<float, 2 * kVec2s>;

/// A thread's share of all the channels of its two pairs.
template <size_t kCount>
using Slabs = cute::array<Fragment, kCount>;

/// One value for each of a thread's two pairs. An index named `second` selects between them.
using PerPair = cute::array<float, 2>;

// Unlike the math library's functions, these spend no instructions on subnormal arguments.
CUTLASS_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

CUTLASS_DEVICE float reciprocal_root(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// The type of the MMA operands: bf16, fp16, or fp32 as the sum of two fp16 terms. `Gpu` is Sm90 or
/// Sm80, which has the instructions that the stages are built from.
template <class Gpu_, class Element_, int kTerms_>
struct Arithmetic {
  using Gpu = Gpu_;
  using Element = Element_;
  static constexpr int kTerms = kTerms_;
  static constexpr bool kIsScaled = std::is_same_v<Element, f16>;
  static_assert(kTerms == 1 || (kTerms == 2 && kIsScaled), "two bf16 terms fall short of fp32");
};

/// Converts a factor to the form in which sigmoid() applies it at no cost.
CUTLASS_DEVICE float as_divisor(float factor) {
  return fabsf(factor) < 2e-38f ? 3e38f : reciprocal(factor);  // 1 / 3e38 is flushed to zero
}

/// Gives sigmoid(argument) / divisor. tanh would be one instruction, but it keeps too few digits of
/// a gate near zero, even for bf16. With two terms, the multiplication that turns e^x into 2^x also
/// loses too many.
template <int kTerms = 1>
CUTLASS_DEVICE float sigmoid(float argument, float divisor = 1) {
  float power = argument * float(-M_LOG2E);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return reciprocal((kTerms == 2 ? expf(-argument) : power) * divisor + divisor);
}

/// Rounds `values` into `packed`, and leaves the rounding error in `values`.
template <class Element, size_t kCount>
CUTLASS_DEVICE void take_term(cute::array<float, 2 * kCount>& values,
                              cute::array<uint32_t, kCount>& packed) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount; ++i) {
    packed[i] = round_pair<Element>(values[2 * i], values[2 * i + 1]);
    float2 taken = widen_pair<Element>(packed[i]);
    values[2 * i] -= taken.x, values[2 * i + 1] -= taken.y;
  }
}

/// A callback that does nothing.
struct NoOp {
  template <class... Any>
  CUTLASS_DEVICE void operator()(Any&&...) const {}
};

/// Replaces each vec2 by `change(index, vec2)`.
template <class Change>
CUTLASS_DEVICE void for_each_vec2(Fragment& values, Change change) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kVec2s; ++i) {
    float2 changed = change(i, float2{values[2 * i], values[2 * i + 1]});
    values[2 * i] = changed.x, values[2 * i + 1] = changed.y;
  }
}

/// threadIdx.x, read so that the compiler does not hoist values derived from it out of the loop
/// over tiles and then spill them.
CUTLASS_DEVICE unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

CUTLASS_DEVICE int quad_lane() { return thread_index() % 4; }

/// Which of its warp's 16 pairs is this thread's first or second.
CUTLASS_DEVICE int pair_in_warp(int second) { return thread_index() % 32 / 4 + 8 * second; }

/// The position of one of a thread's vec2s, within its step or slab.
CUTLASS_DEVICE int position_of(int vec2) { return vec2 / 2 * 8 + 2 * quad_lane(); }

/// Within a group of 32, the position of the value that reduce_over_quads() leaves with this lane.
CUTLASS_DEVICE int reduced_position() { return position_of(pair_in_warp(0)) + pair_in_warp(0) % 2; }

/// This lane's row address for ldmatrix and stmatrix, which transpose 16 channels at a time. The
/// tile of planes is (channel, 64 pairs), with TMA's swizzle.
CUTLASS_DEVICE int transposing_offset() {
  int lane = thread_index() % 32, warp = thread_index() / 32 % 4;
  return (lane / 16 * 8 + lane % 8) * 128 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
}

}  // namespace cudakern::pairwise
