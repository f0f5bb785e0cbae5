// The activations that an op can apply to its output.
#pragma once

#include <cmath>

#include "core/arguments.hpp"

namespace cudakern {

struct Activation {
  enum Kind { none, relu, relu6, hardswish, gelu, gelu_tanh, silu, sigmoid, quick_gelu } kind;

  /// The bounds of a clamp (relu or relu6). They are infinite for the other kinds.
  float low, high;
  /// c0 and c1 of the gate 1 / (1 + 2^(c0 x + c1 x^3)). sigmoid is that gate, and gelu_tanh,
  /// quick_gelu and silu are x times it.
  float exponent[2];

  /// From the option "activation", which is a Kind.
  static Activation of(const Problem& problem) {
    double code = option(problem, "activation");
    if (!(code >= none && code <= quick_gelu)) throw std::invalid_argument("no such activation");
    auto kind = static_cast<Kind>(code);
    float low = kind == relu || kind == relu6 ? 0 : -INFINITY, high = kind == relu6 ? 6 : INFINITY;
    if (kind == gelu_tanh) return {kind, low, high, {-2.3022082f, -0.10294324f}};
    return {kind, low, high, {kind == quick_gelu ? -2.4554670f : -1.4426950f}};
  }

  constexpr bool is_clamp() const { return kind == relu || kind == relu6; }
  /// Whether it is neither the identity nor a clamp.
  constexpr bool is_curved() const { return kind >= hardswish; }
};

}  // namespace cudakern
