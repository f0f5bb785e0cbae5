// The partial sums are few and in L2, so latency is the cost. Up to 8 teams in a block therefore
// share the splits of the same outputs, 4 columns a thread, and meet in shared memory.
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "matmul/finish.cuh"
#include "matmul/passes.hpp"

namespace cudakern::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

struct ReduceParams {
  Reduce reduce;
  Fusion fusion;
  int teams;
  const void* partials;
  void* out;
};

template <class Sum>
struct alignas(16) Quad {
  Sum values[4];

  __device__ void operator+=(const Quad& terms) {
    for (int i = 0; i < 4; ++i) values[i] += terms.values[i];
  }
};

/// Most have a 16-bit result, `Plain`, and at most a bias. Knowing that shortens their kernel.
template <class Sum, class Plain = void>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const ReduceParams params) {
  __shared__ Quad<Sum> team_sums[kThreads];
  const Gemm& gemm = params.reduce.gemm;
  int team_size = kThreads / params.teams, team = threadIdx.x / team_size;
  // The plan keeps a split's size under 2^31 quads.
  uint32_t quads = params.reduce.split_stride() / 4, row_quads = params.reduce.pitch() / 4;
  uint32_t own = blockIdx.x * team_size + threadIdx.x % team_size, quad = min(own, quads - 1);
  uint32_t row = quad / row_quads, item = row / uint32_t(gemm.m), inner = gemm.batch[0];
  int64_t m = row - item * gemm.m, first_n = (quad - row * row_quads) * 4;
  Fusion fusion = params.fusion;
  fusion.is_gated = false, fusion.up_bias = {}, fusion.kept[1] = nullptr;
  if constexpr (!std::is_void_v<Plain>) {
    fusion.bias.dtype = fusion.out_dtype = dtype_of<Plain>();
    fusion.row_scale = fusion.column_scale = {}, fusion.residual = fusion.kept[0] = nullptr;
    fusion.activation = {Activation::none, -INFINITY, INFINITY};
  }
  auto finish = [&](int i) {
    return Finish<Sum>(gemm, fusion, m, min(first_n + i, gemm.n - 1), item % inner, item / inner);
  };

  admit_next_kernel();  // early, since the GEMM before writes only the workspace, and has waited
  wait_for_previous_kernel();

  Finish<Sum> finishes[4] = {finish(0), finish(1), finish(2), finish(3)};
  Quad<Sum> sum{};
  for (int first = team; first < params.reduce.splits; first += kLoadsInFlight * params.teams) {
    Quad<Sum> terms[kLoadsInFlight] = {};
    for (int i = 0; i < kLoadsInFlight; ++i) {
      int64_t split = first + i * params.teams;
      if (split >= params.reduce.splits) continue;
      terms[i] = static_cast<const Quad<Sum>*>(params.partials)[split * quads + quad];
    }
    for (const Quad<Sum>& term : terms) sum += term;
  }
  team_sums[threadIdx.x] = sum;
  __syncthreads();
  if (team > 0 || own >= quads) return;
  for (int other = 1; other < params.teams; ++other)
    sum += team_sums[other * team_size + threadIdx.x];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first_n + i < gemm.n) finishes[i].store(params.out, sum.values[i]);
  }
}

}  // namespace

void Reduce::enqueue(const void* partials, const Fusion& fusion, void* out,
                     const Call& call) const {
  static const Entry for_f16(reduce_kernel<float, f16>), for_bf16(reduce_kernel<float, bf16>),
      for_any(reduce_kernel<float>), for_integers(reduce_kernel<int32_t>);
  int teams = 1;
  while (teams < 8 && teams * kLoadsInFlight < splits) teams *= 2;
  ReduceParams params{*this, fusion, teams, partials, out};
  auto blocks = static_cast<unsigned>(ceil_div(split_stride() / 4, kThreads / teams));
  bool is_plain =
      dtype_bytes(fusion.out_dtype) == 2 &&
      !(fusion.row_scale.data || fusion.residual || fusion.kept[0] || fusion.activation.kind);
  const Entry& entry = is_integer                       ? for_integers
                       : !is_plain                      ? for_any
                       : fusion.out_dtype == DType::f16 ? for_f16
                                                        : for_bf16;
  entry.launch({blocks, kThreads, 1, true}, &params, call);
}

}  // namespace cudakern::matmul
