// The matmul family's view of a problem.
//
// Its tensors are (a, b, bias, out), shaped by torch.matmul's rules; the bias, of shape [N], is
// optional. analyse() reduces any ranks and strides to a batched GEMM with two batch modes.
// The option last_use says that nothing will read a and b again, so they may leave L2 first.
#pragma once

#include "core/kernel.hpp"

namespace cudakern::matmul {

/// In elements. A is (M, K), B is (N, K), the output is (M, N). A mode of extent 1 has stride 0.
struct Strides {
  int64_t row, column, batch[2];
};

/// out = A * B^T + bias, for each of batch[0] x batch[1] items. Kernels take this by value.
struct Gemm {
  int64_t m, n, k, batch[2];
  Strides a, b, out;
  int64_t bias_stride;
  bool bias_by_row;

  /// The same sums with A and B exchanged, written through the transposed output.
  Gemm swapped() const {
    Strides transposed{out.column, out.row, {out.batch[0], out.batch[1]}};
    return {n, m, k, {batch[0], batch[1]}, b, a, transposed, bias_stride, !bias_by_row};
  }
};

struct Pointers {
  const void *a, *b, *bias;
  void* out;
};

/// A mode along which the three tensors step together.
struct Mode {
  int64_t extent, a, b, out;
};

struct Analysis {
  Gemm gemm;
  DType dtype, out_dtype;
  bool has_bias;
  int a_alignment, b_alignment, out_alignment;  // in bytes, over all the outer modes
  std::vector<Mode> outer;                      // batch modes beyond two, looped over by the host
  bool is_last_use = false;
};

/// Throws std::invalid_argument if the tensors do not make a matrix product.
Analysis analyse(const Problem& problem);

/// How TMA can read an operand: along K, along its other mode, or not at all.
enum class Order { k_major, mn_major, strided };

Order operand_order(int64_t rows, int64_t k, const Strides& strides, int alignment, DType dtype);

/// Whether TMA can write the output's rows.
bool has_aligned_rows(const Gemm& gemm, int alignment, DType dtype);

/// Wraps the launches for one Gemm in the loop over the outer modes.
Launches repeat_over_outer_modes(const Analysis& analysis, int64_t workspace_bytes,
                                 std::function<void(const Pointers&, const Call&)> enqueue);

Traits traits(const Problem& problem);

}  // namespace cudakern::matmul
