// The two small kernels that may come before and after a tensor-core GEMM. Hopper only: both
// overlap the kernel before them.
#pragma once

#include "matmul/gemm.hpp"

namespace cudakern::matmul {

/// Copies a 16-bit operand that TMA cannot read into aligned rows.
class Pack {
 public:
  Pack(int64_t rows, int64_t k, const int64_t (&batch)[2], const Strides& strides);

  int64_t bytes() const;
  /// The copy's strides. It stays broadcast along batch modes, and keeps the faster mode first.
  Strides strides() const;
  void enqueue(const void* from, void* to, const Call& call) const;

  struct Shape {
    int64_t lines, length, pitch, batch[2];
    Strides from;  // row: between lines; column: along a line
  };

 private:
  Shape shape_;
  bool along_k_;
};

/// Adds up the fp32 partial sums of a GEMM that was split along K, always in the same order, then
/// adds the bias and rounds. The partial sums are (Split, Batch1, Batch0, M, Pitch).
struct Reduce {
  Gemm gemm;
  DType dtype, out_dtype;
  int splits;

  constexpr int64_t pitch() const { return round_up(gemm.n, 4); }
  constexpr int64_t split_stride() const {
    return gemm.batch[1] * gemm.batch[0] * gemm.m * pitch();
  }
  int64_t bytes() const { return splits * split_stride() * sizeof(float); }
  Strides partial_strides() const {
    return {pitch(), 1, {gemm.m * pitch(), gemm.batch[0] * gemm.m * pitch()}};
  }
  void enqueue(const void* partials, const void* bias, void* out, const Call& call) const;
};

}  // namespace cudakern::matmul
