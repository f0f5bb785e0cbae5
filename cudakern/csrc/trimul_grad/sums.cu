// The kernel that reduces the partial gradients of a stage's parameters: see sums.hpp.
#include <utility>

#include "core/aligned_vector.cuh"
#include "core/overlap.cuh"
#include "pairwise/access.cuh"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {
namespace {

constexpr int kWarps = 16;
constexpr int kEach = 4;  // columns that a lane takes

struct Total {
  PartialGrads from;
  int rows, depth;
  Address matrix, biases;
};

struct Params {
  Total totals[5];
  int count;
};

template <class Real>
__device__ Real* reals(const Address& address) {
  return reinterpret_cast<Real*>(address.data);
}

/// A block takes one row of one matrix, and its warps divide the parts.
template <class Real>
__global__ void __launch_bounds__(32 * kWarps) total_kernel(const __grid_constant__ Params p) {
  using Some = AlignedVector<Real, kEach>;
  __shared__ Some columns[kWarps][32];
  __shared__ Real biases[kWarps];
  wait_for_previous_kernel();
  admit_next_kernel();
  const Total& total = p.totals[blockIdx.x % p.count];
  const PartialGrads& from = total.from;
  int row = blockIdx.x / p.count, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= total.rows) return;
  int64_t line = position_at(row, from.row_run);
  Real bias = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < from.biases.count; i += blockDim.x) {
    bias += reals<Real>(from.biases.first)[i * from.biases.stride + line];
  }

  for (int first = 0; first < from.pitch; first += 32 * kEach) {
    Some own{};
    const Real* at = reals<Real>(from.matrices.first) + line * from.pitch + first + kEach * lane;
    int count = first + kEach * lane < from.pitch ? from.matrices.count : 0;
#pragma unroll 8
    for (int i = warp; i < count; i += kWarps) {
      Some part = Some::load(at + i * from.matrices.stride);
      for (int j = 0; j < kEach; ++j) own.words[j] += part[j];
    }
    columns[warp][lane] = own;
    if (Real sum = sum_over_lanes<32>(bias); lane == 0) biases[warp] = sum;
    __syncthreads();
    int channel = channel_at(first + threadIdx.x, from.depth_run);
    if (threadIdx.x < 32 * kEach && channel < total.depth) {
      Real sum = 0, of_bias = 0;
      for (int i = 0; i < kWarps; ++i) {
        sum += columns[i][threadIdx.x / kEach][threadIdx.x % kEach], of_bias += biases[i];
      }
      reals<Real>(total.matrix)[int64_t{row} * total.depth + channel] = sum;
      if (channel == 0 && total.biases.data) reals<Real>(total.biases)[row] = of_bias;
    }
    __syncthreads();
  }
}

}  // namespace

int64_t sums_size(const Gradient& g) {
  if (g.scope == Scope::project) return 2 * g.c + 4 * g.h * (g.c + 1);
  return 2 * g.h + g.c * (g.h + 1) + g.gate_width() * (g.c + 1);
}

Step finish_sums(const Gradient& g, const PartialGrads& norm,
                 const std::vector<PartialGrads>& layers) {
  bool is_f64 = g.precision == Precision::f64, is_project = g.scope == Scope::project;
  int64_t bytes = is_f64 ? 8 : 4, taken = 0;
  auto next = [&](int64_t count) {
    return Address{kSums, std::exchange(taken, taken + count * bytes)};
  };
  int width = is_project ? g.c : g.h, max_rows = 2;
  Params fixed{{{norm, 2, width, next(2 * width)}}, 1};
  // The next layers, which have one shape. Their weights come before their biases.
  auto add = [&](int count, int rows, int depth) {
    int64_t size = int64_t{rows} * depth;
    Address weights = next(count * size), biases = next(count * rows);
    for (int i = 0; i < count; ++i, ++fixed.count) {
      fixed.totals[fixed.count] = {layers[fixed.count - 1], rows, depth,
                                   weights.after(i * size * bytes), biases.after(i * rows * bytes)};
    }
    max_rows = std::max(max_rows, rows);
  };
  if (is_project) {
    add(2, g.h, g.c), add(2, g.h, g.c);
  } else {
    add(1, g.c, g.h), add(1, g.gate_width(), g.c);
  }

  return [=](const Call& call) {
    static const Entry entry_f32(total_kernel<float>), entry_f64(total_kernel<double>);
    Params p = fixed;
    for (Total& each : p.totals) {
      bind_all(call, each.from.matrices.first, each.from.biases.first, each.matrix, each.biases);
    }
    (is_f64 ? entry_f64 : entry_f32)
        .launch({unsigned(max_rows * p.count), 32 * kWarps, 1, true}, &p, call);
  };
}

}  // namespace cudakern::trimul_grad
