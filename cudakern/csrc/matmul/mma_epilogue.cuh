// The Fusion for the portable variants, on runs of 8 columns.
//
// A gated tile's runs alternate between the gate and up, so a lane and its neighbour have the two
// halves of the same outputs.
#pragma once

#include "core/channel_vector.cuh"
#include "matmul/mma_job.cuh"
#include "sm80/runs.cuh"

namespace cudakern::matmul {

template <class Tiling>
class MmaEpilogue {
  static constexpr int kRun = sm80::kRun;
  static constexpr bool kIsScaled = sizeof(typename Tiling::Element) == 1;
  using Element = std::conditional_t<kIsScaled, float, typename Tiling::Element>;
  using Values = float[kRun];

  /// What a run takes from memory: a float product's residual, or an 8-bit one's scale.
  using Fetched = std::conditional_t<kIsScaled, float, sm80::Run<Element>>;

 public:
  CUTE_DEVICE MmaEpilogue(const MmaParams& params, const Job& job) : p_(params), job_(job) {
    const Fusion& fusion = p_.fusion;
    int within = sm80::Runs<Tiling>::column();
    is_up_ = fusion.is_gated && threadIdx.x % 2;
    column_ = job.columns.first + (fusion.is_gated ? within / (2 * kRun) * kRun : within);
    ChannelVector bias = is_up_ ? fusion.up_bias : fusion.bias;
    CUTE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      int column = min(column_ + i, job.columns.end - 1);
      biases_[i] = read(bias, column, 0.f);
      scales_[i] = kIsScaled ? read(fusion.column_scale, column, 1.f) : 1;
    }
  }

  CUTE_DEVICE void operator()(const typename Tiling::Accumulator& sums) const {
    sm80::Runs<Tiling>::visit(
        sums, [&](int row) { return fetch(job_.rows.first + row); },
        [&](int row, const auto& run, const Fetched& fetched) {
          finish(job_.rows.first + row, run, fetched);
        });
  }

 private:
  /// The columns from this thread's first on; none past the last row.
  CUTE_DEVICE int count(int row) const {
    return row < job_.rows.end ? job_.columns.end - column_ : 0;
  }

  CUTE_DEVICE int64_t offset(const Strides& strides, int row) const {
    return strides.at(row, column_, job_.batch[0], job_.batch[1]);
  }

  CUTE_DEVICE Fetched fetch(int row) const {
    const Fusion& fusion = p_.fusion;
    if constexpr (kIsScaled) {
      return read(fusion.row_scale, min(row, job_.rows.end - 1), 1.f);
    } else {
      if (!p_.has_aligned_residual || !fusion.residual) return {};
      return Fetched::load(residual(row), count(row));
    }
  }

  CUTE_DEVICE const Element* residual(int row) const {
    return static_cast<const Element*>(p_.fusion.residual) +
           offset(p_.fusion.residual_strides, row);
  }

  /// From an 8-bit product. An int32 result passes through a float's bits.
  CUTE_DEVICE void finish(int row, const typename Tiling::Sum (&sums)[kRun],
                          float row_scale) const {
    DType dtype = p_.fusion.out_dtype;
    Values values;
    CUTE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      float sum = std::is_integral_v<typename Tiling::Sum> ? float(int(sums[i])) : sums[i];
      values[i] = dtype == DType::i32 ? __uint_as_float(sums[i])
                                      : sum * row_scale * scales_[i] + biases_[i];
    }
    if (dtype == DType::f16) return store<f16>(p_.out, row, values);
    dtype == DType::bf16 ? store<bf16>(p_.out, row, values) : store<float>(p_.out, row, values);
  }

  CUTE_DEVICE void finish(int row, const Values& sums, const sm80::Run<Element>& fetched) const {
    const Fusion& fusion = p_.fusion;
    Values values, factors;
    CUTE_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = sums[i] + biases_[i] + fetched[i];
    if (fusion.residual && !p_.has_aligned_residual) {
      const Element* from = residual(row);
      CUTE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (i < count(row)) values[i] += float(from[i * fusion.residual_strides.column]);
      }
    }
    if (fusion.kept[0]) store<Element>(is_up_ ? fusion.kept[1] : fusion.kept[0], row, values);

    if (fusion.is_gated) {
      CUTE_UNROLL
      for (int i = 0; i < kRun; ++i) factors[i] = __shfl_xor_sync(~0u, values[i], 1);
    }
    sm80::activate(fusion.activation, values);
    if (fusion.is_gated) {
      CUTE_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] *= factors[i];
    }
    if (is_up_) return;
    bool is_wide = sizeof(Element) == 4 || fusion.out_dtype == DType::f32;
    is_wide ? store<float>(p_.out, row, values) : store<Element>(p_.out, row, values);
  }

  /// Into a tensor that has out's strides.
  template <class Stored>
  CUTE_DEVICE void store(void* tensor, int row, const Values& values) const {
    auto* to =
        static_cast<Stored*>(tensor) + offset(p_.gemm.out, row) + job_.split * p_.split_stride;
    auto run = sm80::Run<Stored>::round(values);
    if (p_.has_aligned_out) return run.store(to, count(row));
    Stored elements[kRun];
    memcpy(elements, &run, sizeof(run));
    CUTE_UNROLL
    for (int i = 0; i < kRun; ++i, to += p_.gemm.out.column) {
      if (i < count(row)) *to = elements[i];
    }
  }

  const MmaParams& p_;
  const Job& job_;
  int column_;
  bool is_up_;
  Values biases_, scales_;
};

}  // namespace cudakern::matmul
