// The forms of the matmul family's problem, and the role of each tensor in them.
//
// The tensors are a form's inputs, then optionally `aux`, and then `out`. a is [..., M, K] and b
// is [..., K, N], by torch.matmul's rules. The option "form" is one of:
//
//   plain             a, b, bias?                    a b + bias
//   linear            a, b, bias?, residual?         activation(a b + bias + residual)
//   gated             a, b [K, 2N], bias?            activation(first half) * second half
//   gated_pair        a, gate, up, bias?, up_bias?   the same, with the halves apart
//   scaled            a, b, scale_a, scale_b, bias?  a b * scale_a[m] * scale_b[n] + bias
//   grouped           a, b [G, K, N], offsets        each group of a's rows times its own b
//   grouped_gradient  a, b, offsets                  out[g] = the sum over group g's part of K
//
// `aux` receives the activation's input, for the backward pass. It is a tensor like out, or two of
// them if the product is gated.
//
// The other options are "activation"; "tf32", which lets fp32 be rounded; "fast", which lets the
// tensor cores accumulate all of an fp8 product; "chained", which says that other fp32
// products' errors add to this one's; and "last_use", which says that nothing will read
// a and b again, so L2 may evict them first. For "rounded", see core/rounding.hpp.
#pragma once

#include "core/problem.hpp"
#include "core/requirement.hpp"

namespace cudakern::matmul {

enum class Form { plain, linear, gated, gated_pair, scaled, grouped, grouped_gradient };

enum Role {
  kA,
  kB,
  kUp,
  kBias,
  kUpBias,
  kResidual,
  kScaleA,
  kScaleB,
  kOffsets,
  kAux,
  kOut,
  kRoles
};

inline constexpr Requirement require{"matmul"};

/// One of the problem's tensors, or a part of one.
struct TensorView : Tensor {
  int index;
  int64_t offset = 0;  // in bytes

  /// The view of the same shape that starts `steps` further along `dim`.
  TensorView after(int dim, int64_t steps) const;
};

/// A problem's tensors by role.
struct BoundTensors {
  Form form;
  std::optional<TensorView> views[kRoles];

  /// That of a and b. If one of them is to be rounded, it is the other's.
  DType input_dtype() const { return std::min(views[kA]->dtype, views[kB]->dtype); }
};

/// Throws std::invalid_argument unless the form's tensors are there, with dtypes that agree.
BoundTensors bind_tensors(const Problem& problem);

constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

}  // namespace cudakern::matmul
