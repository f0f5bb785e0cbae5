// Device code for the activations and their derivatives. Each function takes all of a thread's
// values, so that it branches on the kind only once. As in PyTorch, NaN inputs give NaN outputs.
#pragma once

#include "core/activation.hpp"
#include "core/aligned_vector.cuh"

namespace cudakern {

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// 1 / (1 + 2^power).
__device__ __forceinline__ float fast_logistic(float power) {
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

/// gelu's gate (the normal CDF), accurate enough for a 16-bit or TF32 result. A monotonically
/// decreasing polynomial approximates the logarithm of the tail. The error is 1e-6 of the tail near
/// zero, and below -3 it is less than that of erf() in fp32.
__device__ __forceinline__ float fast_normal_gate(float x) {
  float power = -7.27744748e-7f;
#pragma unroll
  for (float c : {1.21796047e-5f, -4.60460542e-5f, -5.06673474e-4f, 7.5953952e-3f, -0.0529057384f,
                  -0.459055424f, -1.15112662f, -0.999999523f}) {
    power = power * fabsf(x) + c;
  }
  float tail = fast_exp2(power);
  return x < 0 ? tail : 1 - tail;
}

/// The cubic term of Activation::exponent, divided by x. |x| is capped at 100, where the gate is
/// already constant, because a zero coefficient times infinity would be NaN.
__device__ __forceinline__ float cubic_term(const Activation& activation, float x) {
  return activation.exponent[1] * fminf(x * x, 1e4f);
}

/// The gate of gelu_tanh, quick_gelu, silu and sigmoid.
__device__ __forceinline__ float fast_gate(const Activation& activation, float x) {
  return fast_logistic(x * (activation.exponent[0] + cubic_term(activation, x)));
}

__device__ __forceinline__ float hard_gate(float x) { return __saturatef(x * (1.f / 6) + 0.5f); }

/// Applies a curved activation with the approximate gates above, in as little code as possible.
template <int kCount>
__device__ __forceinline__ void apply_curved_fast(const Activation& activation, float* values) {
  if (activation.kind == Activation::hardswish) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= hard_gate(values[i]);
  } else if (activation.kind == Activation::gelu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= fast_normal_gate(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float x = values[i], gate = fast_gate(activation, x);
      values[i] = activation.kind == Activation::sigmoid ? gate : gate * x;
    }
  }
}

/// Clamps two packed 16-bit values at once. Rounding is monotonic, so the clamp may follow it.
template <class Element>
class PairClamp {
 public:
  __device__ explicit PairClamp(const Activation& activation)
      : low_(round_pair<Element>(activation.low, activation.low)),
        high_(round_pair<Element>(activation.high, activation.high)) {}

  __device__ __forceinline__ uint32_t operator()(uint32_t pair) const {
    if constexpr (std::is_same_v<Element, bf16>) {
      asm("max.NaN.bf16x2 %0, %0, %1; min.NaN.bf16x2 %0, %0, %2;"
          : "+&r"(pair)
          : "r"(low_), "r"(high_));
    } else {
      asm("max.NaN.f16x2 %0, %0, %1; min.NaN.f16x2 %0, %0, %2;"
          : "+&r"(pair)
          : "r"(low_), "r"(high_));
    }
    return pair;
  }

 private:
  uint32_t low_, high_;
};

template <class Real>
__device__ __forceinline__ Real clamp(const Activation& activation, Real x) {
  return x < activation.low ? activation.low : x > activation.high ? activation.high : x;
}

/// A curved activation is x times this gate, or for sigmoid the gate alone.
template <class Real>
struct Gate {
  Real value, slope;

  /// `exponential` is exp(), or a faster approximation of it.
  template <class Exponential>
  static __device__ __forceinline__ Gate at(Activation::Kind kind, Real x,
                                            Exponential exponential) {
    if (kind == Activation::hardswish) {
      bool rises = x > -3 && x < 3;
      return {rises ? x * (Real(1) / 6) + Real(0.5) : Real(x >= 3), rises ? Real(1) / 6 : 0};
    }
    if (kind == Activation::gelu) {
      return {erfc(x * Real(-M_SQRT1_2)) / 2, exponential(x * x / -2) * Real(0.3989422804014327)};
    }
    Real steepness = kind == Activation::quick_gelu ? 1.702 : 1, inner = steepness * x;
    if (kind == Activation::gelu_tanh) {
      constexpr Real kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
      inner = x * (kLinear + kCubic * x * x), steepness = kLinear + 3 * kCubic * x * x;
    }
    // Computed from the smaller of the two tails, so that neither end loses precision.
    Real tail = exponential(-fabs(inner)), larger = 1 / (1 + tail), smaller = tail * larger;
    return {inner < 0 ? smaller : larger, smaller * larger * steepness};
  }
};

/// Not inlined, because it is long and the fp32 and fp64 kernels are memory-bound anyway.
template <class Real>
__device__ __noinline__ Gate<Real> exact_gate(Activation::Kind kind, Real x) {
  return Gate<Real>::at(kind, x, [](Real power) { return exp(power); });
}

/// Applies the activation if it is a curved one, and otherwise does nothing.
template <class Element, int kCount>
__device__ __forceinline__ void apply_curved(const Activation& activation,
                                             Real<Element> (&values)[kCount]) {
  if (__builtin_expect(!activation.is_curved(), true)) return;
  if constexpr (sizeof(Element) == 2) {
    apply_curved_fast<kCount>(activation, values);
  } else {
#pragma unroll
    for (auto& x : values) {
      x = exact_gate(activation.kind, x).value * (activation.kind == Activation::sigmoid ? 1 : x);
    }
  }
}

/// The rest of the activation, which follows apply_curved().
template <class Element, int kCount>
__device__ __forceinline__ AlignedVector<Element, kCount> clamp_and_round(
    const Activation& activation, const Real<Element>* values) {
  using Result = AlignedVector<Element, kCount>;
  Real<Element> clamped[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    clamped[i] = Result::kIsPaired ? values[i] : clamp(activation, values[i]);
  Result result = Result::round(clamped);
  if constexpr (Result::kIsPaired) {
#pragma unroll
    for (uint32_t& pair : result.words) pair = PairClamp<Element>(activation)(pair);
  }
  return result;
}

/// The activation of `values`, rounded.
template <class Element, int kCount>
__device__ __forceinline__ AlignedVector<Element, kCount> activate(
    const Activation& activation, Real<Element> (&values)[kCount]) {
  apply_curved<Element>(activation, values);
  return clamp_and_round<Element, kCount>(activation, values);
}

/// Multiplies `grads` by the activation's derivative at `values`.
template <class Element, int kCount>
__device__ __forceinline__ void apply_derivative(const Activation& activation,
                                                 const Real<Element> (&values)[kCount],
                                                 Real<Element> (&grads)[kCount]) {
  auto by_gate = [&](Activation::Kind kind, auto gate_at) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto [gate, slope] = gate_at(kind, values[i]);
      grads[i] *= activation.kind == Activation::sigmoid ? slope : gate + values[i] * slope;
    }
  };
  auto exact = [](Activation::Kind kind, Real<Element> x) { return exact_gate(kind, x); };
  if (__builtin_expect(!activation.is_curved(), true)) {
    // Every comparison with NaN is false, so a NaN bound zeroes no gradient.
    float low = activation.is_clamp() ? 0 : NAN,
          high = activation.kind == Activation::relu6 ? 6 : NAN;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      grads[i] = values[i] <= low || values[i] >= high ? 0 : grads[i];
  } else if constexpr (sizeof(Element) == 2) {
    auto fast = [](Activation::Kind kind, float x) {
      if (kind == Activation::hardswish) return Gate<float>::at(kind, x, [](float) { return 0.f; });
      float gate = __fdividef(1, 1 + __expf(-x));
      return Gate<float>{gate, gate - gate * gate};
    };
    if (activation.kind == Activation::hardswish) {
      by_gate(Activation::hardswish, fast);
    } else if (activation.kind == Activation::silu) {
      by_gate(Activation::silu, fast);
    } else {
      by_gate(activation.kind, exact);
    }
  } else {
    by_gate(activation.kind, exact);
  }
}

}  // namespace cudakern
