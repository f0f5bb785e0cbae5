// Computes an activation's value and derivative together. For 16-bit types the exact formulas would
// be slower than the memory, so those use fast approximations, whose gates have a relative error
// under 1e-5 in both tails.
#pragma once

#include "core/activation.cuh"

namespace cudakern::activation_grad {

__device__ __forceinline__ float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// gelu's gate. The normal distribution's tail over its density is smooth, and this polynomial fits
/// it to 5e-6.
__device__ __forceinline__ Gate<float> fast_normal(float x) {
  float density = 0.39894228f * fast_exp2(x * x * -0.72134752f);
  float t = fast_inverse(1 + 0.31f * fabsf(x)), ratio = -0.185298816f;
#pragma unroll
  for (float c : {0.452279814f, 0.0395151746f, 0.334431172f, 0.301909086f, 0.310471938f}) {
    ratio = ratio * t + c;
  }
  float tail = density * t * ratio;
  return {x < 0 ? tail : 1 - tail, density};
}

/// The gate of gelu_tanh, quick_gelu, silu and sigmoid.
__device__ __forceinline__ Gate<float> fast_logistic(const Activation& activation, float x) {
  float linear = activation.exponent[0], cubic = cubic_term(activation, x);
  float tail = fast_exp2(-fabsf(x * (linear + cubic)));
  float larger = fast_inverse(1 + tail), smaller = tail * larger;
  return {x < 0 ? smaller : larger, smaller * larger * (linear + 3 * cubic) * float(-M_LN2)};
}

/// Multiplies `grads` by the derivative at `values`, and replaces those by their activations.
template <class Element, int kCount>
__device__ __forceinline__ void differentiate(const Activation& activation,
                                              Real<Element> (&values)[kCount],
                                              Real<Element> (&grads)[kCount]) {
  Activation::Kind kind = activation.kind;
  auto by_gate = [&](auto gate_at) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto [gate, slope] = gate_at(values[i]);
      grads[i] *= kind == Activation::sigmoid ? slope : gate + values[i] * slope;
      values[i] = kind == Activation::sigmoid ? gate : gate * values[i];
    }
  };
  if (!activation.is_curved()) {
    apply_derivative<Element>(activation, values, grads);
#pragma unroll
    for (auto& x : values) x = clamp(activation, x);
  } else if constexpr (sizeof(Element) > 2) {
    by_gate([&](Real<Element> x) { return exact_gate(kind, x); });
  } else if (kind == Activation::hardswish) {
    by_gate([](float x) { return Gate<float>::at(Activation::hardswish, x, fast_exp2); });
  } else if (kind == Activation::gelu) {
    by_gate([](float x) { return fast_normal(x); });
  } else {
    by_gate([&](float x) { return fast_logistic(activation, x); });
  }
}

}  // namespace cudakern::activation_grad
