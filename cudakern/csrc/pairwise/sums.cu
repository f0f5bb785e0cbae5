// The kernels that reduce the partial gradients of parameters: see sums.hpp.
#include <utility>

#include "core/aligned_vector.cuh"
#include "core/overlap.cuh"
#include "pairwise/access.cuh"
#include "pairwise/sums.hpp"

namespace cudakern::pairwise {
namespace {

constexpr int kWarps = 16;
constexpr int kEach = 4;  // columns that a lane takes

template <class Real>
__device__ Real* reals(const Address& address) {
  return reinterpret_cast<Real*>(address.data);
}

/// A block takes one row of one matrix, and its warps divide the parts.
template <class Real>
__global__ void __launch_bounds__(32 * kWarps)
    total_kernel(const __grid_constant__ Totals::Params p) {
  using Some = AlignedVector<Real, kEach>;
  __shared__ Some columns[kWarps][32];
  __shared__ Real biases[kWarps];
  wait_for_previous_kernel();
  admit_next_kernel();
  const Totals::Total& total = p.totals[blockIdx.x % p.count];
  const PartialGrads& from = total.from;
  int row = blockIdx.x / p.count, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= total.rows) return;
  int64_t line = position_at(row, from.row_run);
  Real bias = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < from.biases.count; i += blockDim.x) {
    bias += reals<Real>(from.biases.first)[i * from.biases.stride + line * from.bias_pitch];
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

struct ColumnParams {
  Band band;
  ChannelView matrix;
  int splits;
  Address sums;  // (band, split, channel)

  void bind(const Call& call) { bind_all(call, matrix, sums); }
};

/// A warp takes 32 * kEach columns of one pair in every `splits`.
__global__ void __launch_bounds__(32 * kBandWarps)
    column_kernel(const __grid_constant__ ColumnParams p) {
  using Some = AlignedVector<float, kEach>;
  wait_for_previous_kernel();
  int warp = blockIdx.x * kBandWarps + threadIdx.x / 32, split = warp % p.splits;
  int column = (warp / p.splits * 32 + threadIdx.x % 32) * kEach, width = p.matrix.padded();
  if (column >= width) return;
  Some own{};
#pragma unroll 8
  for (int64_t pair = split; pair < p.band.pairs(); pair += p.splits) {
    Some terms = Some::load(reals<float>(p.matrix) + pair * (p.matrix.column / 4) + column);
    for (int i = 0; i < kEach; ++i) own.words[i] += terms[i];
  }
  own.store(reals<float>(p.sums) + (int64_t{p.band.index} * p.splits + split) * width + column);
}

}  // namespace

PartialSums add_column_sums(Bands& bands, const ChannelView& matrix) {
  static const Entry entry(column_kernel);
  int width = matrix.padded(), splits = kEach * bands.splits(width), count = bands.count() * splits;
  Address sums = bands.reserve_reals(int64_t{count} * width);
  bands.launch(entry, splits * ceil_div(width, 32 * kEach), ColumnParams{{}, matrix, splits, sums});
  return {sums, count, width};
}

Totals::Totals(Address first, DType dtype, const PartialGrads& norm, int width)
    : next_(first), dtype_(dtype) {
  params_.totals[params_.count++] = {norm, 2, width, take(2 * width)};
}

void Totals::add(const std::vector<PartialGrads>& layers, int rows, int depth) {
  Total* added = params_.totals + params_.count;
  for (const PartialGrads& each : layers) {
    params_.totals[params_.count++] = {each, rows, depth, take(int64_t{rows} * depth)};
  }
  for (size_t i = 0; i < layers.size(); ++i) added[i].biases = take(rows);
}

Address Totals::take(int64_t count) {
  return std::exchange(next_, next_.after(count * dtype_bytes(dtype_)));
}

Step Totals::step() const {
  int max_rows = 0;
  for (const Total& each : params_.totals) max_rows = std::max(max_rows, each.rows);
  return [max_rows, fixed = params_, is_f64 = dtype_ == DType::f64](const Call& call) {
    static const Entry entry_f32(total_kernel<float>), entry_f64(total_kernel<double>);
    Params p = fixed;
    for (Total& each : p.totals) {
      bind_all(call, each.from.matrices.first, each.from.biases.first, each.matrix, each.biases);
    }
    (is_f64 ? entry_f64 : entry_f32)
        .launch({unsigned(max_rows * p.count), 32 * kWarps, 1, true}, &p, call);
  };
}

}  // namespace cudakern::pairwise
