// The split-K reduction kernel. The partial sums are few and in L2, so it is bound by latency. Up
// to 8 groups of threads in a block therefore divide the splits of the same outputs, 4 columns a
// thread, and combine their sums in shared memory.
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "matmul/passes.hpp"
#include "matmul/scalar_epilogue.cuh"

namespace cudakern::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;

struct ReduceParams {
  Reduce reduce;
  Fusion fusion;
  bool rounds_bias;
  int groups;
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

/// Most products have a 16-bit output and no fusion but a bias. `Out16` is then the output's type,
/// which makes the kernel shorter.
template <class Sum, class Out16 = void>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const ReduceParams params) {
  __shared__ Quad<Sum> group_sums[kThreads];
  const Gemm& gemm = params.reduce.gemm;
  int group_size = kThreads / params.groups, group = threadIdx.x / group_size;
  // The plan keeps a split's size under 2^31 quads.
  uint32_t quads = params.reduce.split_stride() / 4, row_quads = params.reduce.pitch() / 4;
  uint32_t own = blockIdx.x * group_size + threadIdx.x % group_size, quad = min(own, quads - 1);
  uint32_t row = quad / row_quads, item = row / uint32_t(gemm.m), inner = gemm.batch[0];
  int64_t m = row - item * gemm.m, first_n = (quad - row * row_quads) * 4;
  Fusion fusion = params.fusion;
  fusion.is_gated = false, fusion.up_bias = {}, fusion.aux[1] = nullptr;
  if constexpr (!std::is_void_v<Out16>) {
    fusion.bias.dtype = fusion.out_dtype = dtype_of<Out16>();
    fusion.row_scale = fusion.column_scale = {}, fusion.residual = fusion.aux[0] = nullptr;
    fusion.activation = {Activation::none, -INFINITY, INFINITY};
  }
  auto finish = [&](int i) {
    return ScalarEpilogue<Sum>(gemm, fusion, m, min(first_n + i, gemm.n - 1), item % inner,
                               item / inner);
  };

  admit_next_kernel();  // early, since the GEMM before writes only the workspace, and has waited
  wait_for_previous_kernel();

  ScalarEpilogue<Sum> epilogues[4] = {finish(0), finish(1), finish(2), finish(3)};
  Quad<Sum> sum{};
  for (int first = group; first < params.reduce.splits; first += kLoadsInFlight * params.groups) {
    Quad<Sum> terms[kLoadsInFlight] = {};
    for (int i = 0; i < kLoadsInFlight; ++i) {
      int64_t split = first + i * params.groups;
      if (split >= params.reduce.splits) continue;
      terms[i] = static_cast<const Quad<Sum>*>(params.partials)[split * quads + quad];
    }
    for (const Quad<Sum>& term : terms) sum += term;
  }
  group_sums[threadIdx.x] = sum;
  __syncthreads();
  if (group > 0 || own >= quads) return;
  for (int other = 1; other < params.groups; ++other)
    sum += group_sums[other * group_size + threadIdx.x];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (std::is_void_v<Out16> && params.rounds_bias) epilogues[i].round_bias();
    if (first_n + i < gemm.n) epilogues[i].store(params.out, sum.values[i]);
  }
}

}  // namespace

void Reduce::enqueue(const void* partials, const Fusion& fusion, void* out,
                     const Call& call) const {
  static const Entry for_f16(reduce_kernel<float, f16>), for_bf16(reduce_kernel<float, bf16>),
      for_any(reduce_kernel<float>), for_integers(reduce_kernel<int32_t>);
  int groups = 1;
  while (groups < 8 && groups * kLoadsInFlight < splits) groups *= 2;
  bool is_narrow = dtype_bytes(fusion.out_dtype) == 2 && !fusion.row_scale.data;
  bool rounds_bias = is_narrow && fusion.bias.data && fusion.bias.dtype == DType::f32;
  ReduceParams params{*this, fusion, rounds_bias, groups, partials, out};
  auto blocks = static_cast<unsigned>(ceil_div(split_stride() / 4, kThreads / groups));
  bool is_bias_only =
      is_narrow && !(rounds_bias || fusion.residual || fusion.aux[0] || fusion.activation.kind);
  const Entry& entry = is_integer                       ? for_integers
                       : !is_bias_only                  ? for_any
                       : fusion.out_dtype == DType::f16 ? for_f16
                                                        : for_bf16;
  entry.launch({blocks, kThreads, 1, true}, &params, call);
}

}  // namespace cudakern::matmul
