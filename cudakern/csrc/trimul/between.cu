// The kernels between a band's products, for project and emit.
#include "trimul/strips.cuh"

namespace cudakern::trimul {
namespace {

constexpr int kThreads = 32 * kBandWarps;

/// A warp folds one row.
template <class Work>
__global__ void __launch_bounds__(kThreads) fold_kernel(const __grid_constant__ FoldParams p) {
  using Real = Real<Work>;
  int line = warp_of_grid(), height = round_up(p.to.rows, kStripChannels), row = line % height;
  int pitch = round_up(p.to.depth, kStripChannels);
  const auto& [weights, biases] = p.layers[line / height];
  const auto& [gains, shifts] = p.norm;
  Real shift = 0;
  for (int i = threadIdx.x % 32; i < pitch; i += 32) {
    Real folded = 0;
    if (row < p.to.rows && i < p.to.depth) {
      Real weight = read<Real>(weights, row * weights.row + i * weights.column);
      folded = weight * read<Real>(gains, i * gains.row, 1);
      shift += weight * read<Real>(shifts, i * shifts.row);
    }
    reinterpret_cast<Work*>(p.to.weights.data)[int64_t{line} * pitch + i] = Work(folded);
  }
  shift = sum_over_lanes<32>(shift) + (row < p.to.rows ? read<Real>(biases, row * biases.row) : 0);
  if (threadIdx.x % 32 == 0) reinterpret_cast<Real*>(p.to.biases.data)[line] = shift;
}

/// A warp takes one piece, and reads it twice. Deviations are from the mean of the first group, so
/// the variance survives a mean far from zero.
template <class Work>
__global__ void __launch_bounds__(kThreads)
    normalise_kernel(const __grid_constant__ NormaliseParams p) {
  using Real = Real<Work>;
  Cursor<Work> cursor(p.band, warp_of_grid());
  int width = p.from.width, groups = ceil_div(width, kGroupChannels);
  Real pivots[2] = {}, sums[2] = {}, squares[2] = {}, scales[2], shifts[2];
  for (int group = 0; group < groups; ++group) {
    Strip<Work> strip = cursor.read(p.from, strip_of(group));
    if (group == 0) {
      for_each_in_strip([&](int second, int i) { pivots[second] += strip[second][i]; });
      for (Real& pivot : pivots) pivot = sum_over_lanes<4>(pivot) / min(width, kGroupChannels);
    }
    for_each_in_strip([&](int second, int i) {
      Real deviation = strip_of(group) + i < width ? strip[second][i] - pivots[second] : 0;
      sums[second] += deviation, squares[second] += deviation * deviation;
    });
  }
  for (int i : {0, 1}) {
    Real mean = sum_over_lanes<4>(sums[i]) / width;
    Real variance = sum_over_lanes<4>(squares[i]) / width - mean * mean;
    scales[i] = 1 / sqrt(variance + Real(p.eps)), shifts[i] = -mean * scales[i];
    if (threadIdx.x % 4 == 0)
      reinterpret_cast<Real*>(p.to.scales.data)[cursor.in_band(i)] = scales[i];
  }
  for (int group = groups - 1; group >= 0; --group) {  // the latest are likeliest to be in L1
    Strip<Work> strip = cursor.read(p.from, strip_of(group));
    for_each_in_strip([&](int second, int i) {
      strip[second][i] = (strip[second][i] - pivots[second]) * scales[second] + shifts[second];
    });
    cursor.write(p.to.rows, strip_of(group), strip);
  }
}

template <class Work>
__global__ void __launch_bounds__(kThreads, gater_blocks(sizeof(Work)))
    gate_kernel(const __grid_constant__ GateParams p) {
  Gater<Work> gater(p.gating, p.sharers);
  if (gater.is_idle()) return;
  for (int piece = gater.sharer; piece < p.band.pieces(); piece += p.sharers) {
    Cursor<Work> cursor(p.band, piece);
    auto inputs = gater.fetch(cursor);
    Strip<Work> strip = cursor.read(p.residual, gater.channel);
    gater.for_each(inputs, [&](int second, int i, auto terms) {
      strip[second][i] += terms.mask * terms.opening * terms.value;
    });
    cursor.write(p.out, gater.channel, strip);
  }
}

}  // namespace

const Entry& fold_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return fold_kernel<decltype(work)>; });
}

const Entry& normalise_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return normalise_kernel<decltype(work)>; });
}

const Entry& gate_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return gate_kernel<decltype(work)>; });
}

}  // namespace cudakern::trimul
