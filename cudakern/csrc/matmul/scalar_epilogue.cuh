// Applies the Fusion to one output element, for the SIMT kernels and the split-K reduction.
#pragma once

#include "core/activation.cuh"
#include "core/channel_vector.cuh"
#include "matmul/gemm.hpp"

namespace cudakern::matmul {

/// `Sum` is float, double or int32_t.
template <class Sum>
class ScalarEpilogue {
  using Real = cudakern::Real<Sum>;

 public:
  /// Issues all the loads, so construct it early enough to hide their latency.
  __device__ ScalarEpilogue(const Gemm& gemm, const Fusion& fusion, int64_t m, int64_t n,
                            int64_t inner, int64_t outer)
      : fusion_(fusion),
        offset_(gemm.out.at(m, n, inner, outer) * bytes()),
        row_scale_(read(fusion.row_scale, m, Real(1))),
        column_scale_(read(fusion.column_scale, n, Real(1))),
        bias_(read(fusion.bias, fusion.bias_by_row ? m : n, Real(0))),
        up_bias_(read(fusion.up_bias, n, Real(0))),
        residual_(read({const_cast<void*>(fusion.residual), bytes(), fusion.out_dtype},
                       fusion.residual_strides.at(m, n, inner, outer), Real(0))) {}

  /// To the output's 16-bit type, as autocast would have.
  __device__ void round_bias() {
    bias_ = fusion_.out_dtype == DType::f16 ? float(f16(bias_)) : float(bf16(bias_));
  }

  __device__ void store(void* out, Sum sum, Sum up_sum = 0) const {
    if (std::is_integral_v<Sum> && fusion_.out_dtype == DType::i32) {
      *reinterpret_cast<Sum*>(static_cast<char*>(out) + offset_) = sum;
      return;
    }
    Real value = Real(sum) * row_scale_ * column_scale_ + bias_ + residual_;
    Real up = fusion_.is_gated ? Real(up_sum) + up_bias_ : 1;
    if (fusion_.aux[0]) put(fusion_.aux[0], value);
    if (fusion_.aux[1]) put(fusion_.aux[1], up);
    Real values[1] = {value};
    apply_curved<Real>(fusion_.activation, values);
    put(out, clamp(fusion_.activation, values[0]) * up);
  }

 private:
  __device__ int bytes() const {
    return sizeof(Sum) == 8 ? 8 : fusion_.out_dtype <= DType::bf16 ? 2 : 4;
  }

  __device__ void put(void* tensor, Real value) const {
    write(static_cast<char*>(tensor) + offset_, fusion_.out_dtype, value);
  }

  const Fusion& fusion_;
  int64_t offset_;  // in bytes
  Real row_scale_, column_scale_, bias_, up_bias_, residual_;
};

}  // namespace cudakern::matmul
