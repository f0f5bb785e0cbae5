// The partial sums are few and in L2, so latency is the cost. Up to 8 teams in a block therefore
// share the splits of the same outputs, 4 columns a thread, and meet in shared memory.
#include "core/driver.hpp"
#include "core/element.cuh"
#include "core/overlap.cuh"
#include "matmul/passes.hpp"

namespace cudakern::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

struct ReduceParams {
  Reduce reduce;
  int teams;
  const float4* partials;
  const void* bias;
  void* out;
};

__device__ void add(float4& sum, const float4& term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

template <class Element>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const ReduceParams params) {
  __shared__ float4 team_sums[kThreads];
  const Gemm& gemm = params.reduce.gemm;
  int team_size = kThreads / params.teams, team = threadIdx.x / team_size;
  // The plan keeps a split's size under 2^31 quads.
  uint32_t quads = params.reduce.split_stride() / 4, row_quads = params.reduce.pitch() / 4;
  uint32_t quad = blockIdx.x * team_size + threadIdx.x % team_size;
  uint32_t row = quad / row_quads, item = row / uint32_t(gemm.m), inner = gemm.batch[0];
  int64_t m = row - item * gemm.m, first_n = (quad - row * row_quads) * 4;
  int64_t origin =
      item % inner * gemm.out.batch[0] + item / inner * gemm.out.batch[1] + m * gemm.out.row;

  admit_next_kernel();
  wait_for_previous_kernel();

  float4 sum{};
  float bias[4] = {};
  if (quad < quads) {
    for (int i = 0; i < 4; ++i) {
      if (!params.bias || team > 0 || first_n + i >= gemm.n) continue;
      int64_t index = gemm.bias_by_row ? m : first_n + i;
      bias[i] = float(static_cast<const Element*>(params.bias)[index * gemm.bias_stride]);
    }
    for (int first = team; first < params.reduce.splits; first += kLoadsInFlight * params.teams) {
      float4 terms[kLoadsInFlight] = {};
      for (int i = 0; i < kLoadsInFlight; ++i) {
        int64_t split = first + i * params.teams;
        if (split < params.reduce.splits) terms[i] = params.partials[split * quads + quad];
      }
      for (const float4& term : terms) add(sum, term);
    }
  }
  team_sums[threadIdx.x] = sum;
  __syncthreads();
  if (team > 0 || quad >= quads) return;
  for (int other = 1; other < params.teams; ++other) {
    add(sum, team_sums[other * team_size + threadIdx.x]);
  }

  float values[4] = {sum.x + bias[0], sum.y + bias[1], sum.z + bias[2], sum.w + bias[3]};
  for (int i = 0; i < 4; ++i) {
    if (first_n + i >= gemm.n) continue;
    int64_t offset = origin + (first_n + i) * gemm.out.column;
    if (params.reduce.out_dtype == DType::f32) {
      static_cast<float*>(params.out)[offset] = values[i];
    } else {
      static_cast<Element*>(params.out)[offset] = Element(values[i]);
    }
  }
}

}  // namespace

void Reduce::enqueue(const void* partials, const void* bias, void* out, const Call& call) const {
  static const Entry for_f16(reduce_kernel<f16>), for_bf16(reduce_kernel<bf16>);
  int teams = 1;
  while (teams < 8 && teams * kLoadsInFlight < splits) teams *= 2;
  ReduceParams params{*this, teams, static_cast<const float4*>(partials), bias, out};
  auto blocks = static_cast<unsigned>(ceil_div(split_stride() / 4, kThreads / teams));
  (dtype == DType::f16 ? for_f16 : for_bf16).launch({blocks, kThreads, 1, true}, &params, call);
}

}  // namespace cudakern::matmul
