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

/// Deviations are from a first estimate of the mean, so the variance survives a mean far from zero.
template <class Work, bool kIsWide>
__global__ void __launch_bounds__(32 * kTeamsWarps, team_blocks(sizeof(Work), kIsWide))
    normalise_kernel(const __grid_constant__ NormaliseParams p) {
  using Real = Real<Work>;
  int width = p.from.width;
  Team<kIsWide> team(width);
  Cursor<Work> cursor(p.band, team.piece);
  wait_for_previous_kernel();
  auto read = [&](int channel) { return cursor.read(p.from, channel); };
  Strip<Work> first = read(team.channel());

  Real share = Real(1) / width, pivots[2] = {}, moments[4] = {}, scales[2], shifts[2];
  team.for_each(first, read, [&](int, Strip<Work> strip) {
    for_each_in_strip([&](int second, int i) { pivots[second] += strip[second][i]; });
  });
  team.add_up(pivots);
  for (Real& pivot : pivots) pivot *= share;
  team.for_each(first, read, [&](int channel, Strip<Work> strip) {
    for_each_in_strip([&](int second, int i) {
      Real deviation = channel + i < width ? strip[second][i] - pivots[second] : 0;
      moments[second] += deviation, moments[2 + second] += deviation * deviation;
    });
  });
  team.add_up(moments);
  for (int i : {0, 1}) {
    Real mean = moments[i] * share, variance = moments[2 + i] * share - mean * mean;
    scales[i] = rsqrt(variance + Real(p.eps)), shifts[i] = -mean * scales[i];
    if (team.channel() == 0) {
      reinterpret_cast<Real*>(p.to.scales.data)[cursor.in_band(i)] = scales[i];
    }
  }
  team.for_each(first, read, [&](int channel, Strip<Work> strip) {
    for_each_in_strip([&](int second, int i) {
      strip[second][i] = (strip[second][i] - pivots[second]) * scales[second] + shifts[second];
    });
    cursor.write(p.to.rows, channel, strip);
  });
}

template <class Work>
__global__ void __launch_bounds__(kThreads, gater_blocks(sizeof(Work)))
    gate_kernel(const __grid_constant__ GateParams p) {
  wait_for_previous_kernel();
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

const Entry& normalise_entry(DType dtype, int width) {
  return entry_for(dtype, width, [](auto work, auto is_wide) {
    return normalise_kernel<decltype(work), decltype(is_wide)::value>;
  });
}

const Entry& gate_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return gate_kernel<decltype(work)>; });
}

}  // namespace cudakern::trimul
