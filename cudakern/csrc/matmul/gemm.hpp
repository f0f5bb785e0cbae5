// The matmul family's analysis of a problem. analyse() reduces any form, ranks and strides to a
// batched GEMM with two batch modes, and its fused epilogue.
#pragma once

#include "core/activation.hpp"
#include "core/image.hpp"
#include "core/kernel.hpp"
#include "matmul/forms.hpp"

namespace cudakern::matmul {

/// In elements. A is (M, K), B is (N, K), the output is (M, N). A mode of extent 1 has stride 0.
struct Strides {
  int64_t row, column, batch[2];

  Strides transposed() const { return {column, row, {batch[0], batch[1]}}; }
  constexpr int64_t at(int64_t m, int64_t n, int64_t inner, int64_t outer) const {
    return m * row + n * column + inner * batch[0] + outer * batch[1];
  }
};

/// out = A * B^T, for each of batch[0] x batch[1] items. Kernels take this by value.
struct Gemm {
  int64_t m, n, k, batch[2];
  Strides a, b, out;

  /// The same product with A and B exchanged, written through the transposed output.
  Gemm swapped() const { return {n, m, k, {batch[0], batch[1]}, b, a, out.transposed()}; }
};

/// The fused epilogue: activation(sum * scales + bias + residual), times up + up_bias if gated. A
/// tensor that is absent has a null address.
struct Fusion {
  ChannelVector row_scale, column_scale, bias, up_bias;
  bool bias_by_row, is_gated;
  DType out_dtype;  // also that of the residual and of aux
  const void* residual;
  Strides residual_strides;
  Activation activation;
  void* aux[2];  // with out's strides

  Fusion swapped() const;
};

/// In a grouped product, the batch's items are groups that partition either M or K. A group ends at
/// its offset, clamped to lie between the previous group's end and the mode's length.
struct Groups {
  enum Mode { none, of_rows, of_depth } mode;
  const int32_t* offsets;
  int64_t stride;

  template <class Index>
  constexpr Index end(Index group, Index start, Index length) const {
    Index offset = offsets[group * stride];
    return offset < start ? start : offset > length ? length : offset;
  }
};

/// One call's addresses.
struct Pointers {
  const void *a, *b, *up;
  void* out;
  Fusion fusion;
  Groups groups;
};

/// A batch mode's extent, and each tensor's stride along it.
struct Mode {
  int64_t extent, a, b, out, residual;
};

/// How TMA can read an operand: along K, along its other mode, or not at all.
enum class Order { k_major, mn_major, strided };

struct Analysis {
  BoundTensors bound;
  Gemm gemm;
  Strides up;
  Fusion fusion;  // without addresses
  Groups groups;
  std::vector<Mode> outer;  // batch modes beyond two, looped over by the host
  bool allows_tf32, is_fast, is_last_use, is_chained;

  bool has(Role role) const { return bound.views[role].has_value(); }
  DType dtype(Role role) const { return bound.views[role]->dtype; }
  /// In bytes, at every index of the outer modes. Out's alignment holds for aux too.
  int alignment(Role role) const { return bound.views[role]->alignment; }
  /// `role` is kA, kB or kUp.
  Order order(Role role) const;
  /// Whether kernels can write out's dtype: that of the inputs, float32 for 16-bit inputs, int32
  /// for int8, or any that a scaled product allows.
  bool has_supported_out_dtype() const;
};

/// Throws std::invalid_argument if the tensors do not make a matrix product.
Analysis analyse(const Problem& problem);

/// Whether TMA can write the output's rows.
bool has_aligned_rows(const Gemm& gemm, int alignment, DType dtype);

/// Wraps the launches for one Gemm in the loop over the outer modes.
Launches repeat_over_outer_modes(const Analysis& analysis, int64_t workspace_bytes,
                                 std::function<void(const Pointers&, const Call&)> enqueue);

}  // namespace cudakern::matmul
