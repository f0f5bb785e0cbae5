// The forms of the matmul family's problem, and which tensor plays which part in each.
//
// The tensors are a form's inputs, then optionally `kept`, and then `out`. a is [..., M, K] and b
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
// `kept` gets what went into the activation: a tensor like out, or two of them if gated.
//
// The other options are "activation"; "tf32", which lets fp32 be rounded; "fast", which leaves
// fp8's sums to the tensor cores; and "last_use": nothing will read a and b again, so they may
// leave L2 first.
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
  kKept,
  kOut,
  kRoles
};

inline constexpr Requirement require{"matmul"};

/// One of the problem's tensors, or a part of one.
struct Part : Tensor {
  int index;
  int64_t offset = 0;  // in bytes

  /// What is left after `steps` along `dim`, with the same shape.
  Part after(int dim, int64_t steps) const;
};

struct Cast {
  Form form;
  std::optional<Part> parts[kRoles];
};

/// Throws std::invalid_argument unless the form's tensors are there, with dtypes that agree.
Cast cast(const Problem& problem);

constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

}  // namespace cudakern::matmul
