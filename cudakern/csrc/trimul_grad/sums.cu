#include <utility>

#include "core/bundle.cuh"
#include "core/overlap.cuh"
#include "trimul/access.cuh"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {
namespace {

constexpr int kRowWarps = 8, kColumnWarps = 32;
constexpr int kEach = 4;  // columns that a lane takes

struct Unfolding {
  Collected from;
  Matrix weight;
  Layer norm;
  int rows, depth;
  Address weight_grad, bias_grad;
  Address terms;  // (row, 2, depth), whose sums over the rows are the norm's gradients; or absent
};

struct UnfoldParams {
  Unfolding layers[4];
  int count;
};

struct Total {
  Parts parts;
  int width;
  Address to;
};

struct TotalParams {
  Total totals[3];
  int count;
};

template <class Real>
__device__ Real* reals(const Address& address) {
  return reinterpret_cast<Real*>(address.data);
}

/// One element of every `step`-th part, from `first` on.
template <class Real>
__device__ Real sum_of(const Parts& parts, int64_t element, int first, int step) {
  Real sum = 0;
#pragma unroll 8
  for (int i = first; i < parts.count; i += step) {
    sum += reals<Real>(parts.first)[i * parts.stride + element];
  }
  return sum;
}

/// A block takes one row of one layer, and its warps divide the parts.
template <class Real>
__global__ void __launch_bounds__(32 * kRowWarps)
    unfold_kernel(const __grid_constant__ UnfoldParams p) {
  using Some = Bundle<Real, kEach>;
  __shared__ Some products[kRowWarps][32];
  __shared__ Real biases[kRowWarps];
  wait_for_previous_kernel();
  admit_next_kernel();
  const Unfolding& layer = p.layers[blockIdx.x % p.count];
  const Collected& from = layer.from;
  int row = blockIdx.x / p.count, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= layer.rows) return;
  int64_t line = position_at(row, from.row_run);
  Real own_bias = sum_of<Real>(from.biases, line, threadIdx.x, blockDim.x);

  for (int first = 0; first < from.pitch; first += 32 * kEach) {
    Some own{};
    const Real* at = reals<Real>(from.products.first) + line * from.pitch + first + kEach * lane;
    int count = first + kEach * lane < from.pitch ? from.products.count : 0;
#pragma unroll 8
    for (int i = warp; i < count; i += kRowWarps) {
      Some part = Some::load(at + i * from.products.stride);
      for (int j = 0; j < kEach; ++j) own.words[j] += part[j];
    }
    products[warp][lane] = own;
    if (Real sum = sum_over_lanes<32>(own_bias); lane == 0) biases[warp] = sum;
    __syncthreads();
    int channel = channel_at(first + threadIdx.x, from.depth_run);
    if (threadIdx.x < 32 * kEach && channel < layer.depth) {
      Real product = 0, bias = 0;
      for (int i = 0; i < kRowWarps; ++i) {
        product += products[i][threadIdx.x / kEach][threadIdx.x % kEach], bias += biases[i];
      }
      product *= from.scale, bias *= from.scale;
      const auto& [gain, shift] = layer.norm;
      int64_t in_row = int64_t{row} * layer.depth;
      reals<Real>(layer.weight_grad)[in_row + channel] =
          product * read<Real>(gain, channel * gain.row, 1) +
          bias * read<Real>(shift, channel * shift.row);
      if (channel == 0) reals<Real>(layer.bias_grad)[row] = bias;
      if (Real* terms = reals<Real>(layer.terms)) {
        Real weight =
            read<Real>(layer.weight, row * layer.weight.row + channel * layer.weight.column);
        terms[2 * in_row + channel] = weight * product;
        terms[2 * in_row + layer.depth + channel] = weight * bias;
      }
    }
    __syncthreads();
  }
}

/// A block takes 32 columns of one total.
template <class Real>
__global__ void __launch_bounds__(32 * kColumnWarps)
    total_kernel(const __grid_constant__ TotalParams p) {
  __shared__ Real sums[kColumnWarps][33];
  wait_for_previous_kernel();
  admit_next_kernel();
  const Total& total = p.totals[blockIdx.x % p.count];
  int first = blockIdx.x / p.count * 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  sums[warp][lane] =
      first + lane < total.width ? sum_of<Real>(total.parts, first + lane, warp, kColumnWarps) : 0;
  __syncthreads();
  Real sum = sum_over_lanes<32>(sums[lane][warp]);
  if (lane == 0 && first + warp < total.width) reals<Real>(total.to)[first + warp] = sum;
}

template <class Real>
void enqueue(UnfoldParams unfold, TotalParams total, const Call& call) {
  static const Entry unfolding(unfold_kernel<Real>), totalling(total_kernel<Real>);
  int rows = 0, width = 0;
  for (Unfolding& each : unfold.layers) {
    bind_all(call, each.from.products.first, each.from.biases.first, each.weight, each.norm,
             each.weight_grad, each.bias_grad, each.terms);
    rows = std::max(rows, each.rows);
  }
  for (Total& each : total.totals) {
    bind_all(call, each.parts.first, each.to);
    width = std::max(width, each.width);
  }
  unfolding.launch({unsigned(rows * unfold.count), 32 * kRowWarps, 1, true}, &unfold, call);
  unsigned blocks = ceil_div(width, 32) * total.count;
  totalling.launch({blocks, 32 * kColumnWarps, 1, true}, &total, call);
}

}  // namespace

int64_t sums_size(const Gradient& g) {
  if (g.scope == Scope::project) return 2 * g.c + 4 * g.h * (g.c + 1);
  return 2 * (g.c + g.h) + g.c * (g.h + 1) + g.gate_width() * (g.c + 1);
}

Step finish_sums(const Gradient& g, const std::vector<Collected>& layers,
                 WorkspaceLayout& workspace, Parts gains, Parts shifts) {
  bool is_f64 = g.precision == Precision::f64;
  int64_t bytes = is_f64 ? 8 : 4, taken = 0;
  auto next = [&](int64_t count) {
    return Address{kSums, std::exchange(taken, taken + count * bytes)};
  };
  UnfoldParams unfold{};
  TotalParams total{};
  // Layers of one shape that follow one norm, in pairs whose weights come before their biases.
  auto add = [&](const std::vector<Layer>& own, const Layer& norm, Address norm_grad, int rows,
                 int depth) {
    int count = own.size(), together = std::min(count, 2);
    int64_t size = int64_t{rows} * depth;
    Address terms;
    if (norm_grad.slot == kSums) {
      terms = Address::in_workspace(workspace.reserve(count * 2 * size * bytes));
      total.totals[total.count++] = {{terms, count * rows, 2 * depth}, 2 * depth, norm_grad};
    }
    for (int first = 0; first < count; first += together) {
      Address weights = next(together * size), biases = next(together * rows);
      for (int i = 0; i < together; ++i, ++unfold.count) {
        unfold.layers[unfold.count] = {layers[unfold.count],
                                       own[first + i].weight,
                                       norm,
                                       rows,
                                       depth,
                                       weights.after(i * size * bytes),
                                       biases.after(i * rows * bytes),
                                       terms.after((first + i) * 2 * size * bytes)};
      }
    }
  };

  Address norm_in = next(2 * g.c);
  if (g.scope == Scope::project) {
    add({g.a.value, g.b.value, g.a.gate, g.b.gate}, g.norm_in, norm_in, g.h, g.c);
  } else {
    if (g.hidden_gate) {
      for (const Parts& parts : {gains, shifts}) {
        total.totals[total.count++] = {parts, int(g.h), next(g.h)};
      }
      add({g.p_out}, {}, {}, g.c, g.h);
    } else {
      add({g.p_out}, g.norm_out, next(2 * g.h), g.c, g.h);
    }
    add({g.g_out}, g.norm_in, norm_in, g.gate_width(), g.c);
  }
  return
      [=](const Call& call) { (is_f64 ? enqueue<double> : enqueue<float>)(unfold, total, call); };
}

}  // namespace cudakern::trimul_grad
