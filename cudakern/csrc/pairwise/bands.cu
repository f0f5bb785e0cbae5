// The forward kernels that run between a band's GEMMs (bands.hpp): copying the weights, LayerNorm,
// and gating.
#include "pairwise/vector_io.cuh"

namespace cudakern::pairwise {
namespace {

constexpr int kThreads = 32 * kBandWarps;

/// A warp copies one row of the weights. The first warp also copies the norm's parameters.
template <class Work>
__global__ void __launch_bounds__(kThreads) stack_kernel(const __grid_constant__ StackParams p) {
  using Real = Real<Work>;
  int line = warp_of_grid(), height = round_up(p.to.rows, kThreadChannels), row = line % height;
  int pitch = round_up(p.to.depth, kThreadChannels);
  const auto& [weights, biases] = p.layers[line / height];
  bool is_real = row < (line / height + 1 < p.to.layers ? p.to.rows : p.to.last_rows);
  for (int i = threadIdx.x % 32; i < pitch; i += 32) {
    Real weight =
        is_real && i < p.to.depth ? read<Real>(weights, row * weights.row + i * weights.column) : 0;
    int64_t at = p.transposes ? int64_t{i} * p.to.height() + line : int64_t{line} * pitch + i;
    reinterpret_cast<Work*>(p.to.weights.data)[at] = Work(weight);
    if (line > 0) continue;
    const auto& [gains, shifts] = p.norm;
    Real* affine = reinterpret_cast<Real*>(p.to.affine.data) + i;
    affine[0] = i < p.to.depth ? read<Real>(gains, i * gains.row, 1) : 0;
    affine[pitch] = i < p.to.depth ? read<Real>(shifts, i * shifts.row) : 0;
  }
  if (threadIdx.x % 32 != 0) return;
  reinterpret_cast<Real*>(p.to.biases.data)[line] =
      is_real ? read<Real>(biases, row * biases.row) : 0;
}

/// The moments are taken about a first estimate of the mean, so the variance stays accurate when
/// the mean is far from zero.
template <class Work, bool kIsWide>
__global__ void __launch_bounds__(32 * kNormBlockWarps, norm_blocks_per_sm(sizeof(Work), kIsWide))
    normalise_kernel(const __grid_constant__ NormaliseParams p) {
  using Real = Real<Work>;
  const NormResult& normed = p.normed;
  int width = normed.from.width;
  WarpSet<kIsWide> warp_set(width);
  Cursor<Work> cursor(p.band, warp_set.index);
  wait_for_previous_kernel();
  auto read = [&](int channel) { return cursor.read(normed.from, channel); };
  ThreadTile<Work> first = read(warp_set.channel());

  Real inverse_width = Real(1) / width, pivots[2] = {}, moments[4] = {}, scales[2], shifts[2];
  warp_set.for_each(first, read, [&](int, ThreadTile<Work> elements) {
    for_each_in_thread_tile([&](int second, int i) { pivots[second] += elements[second][i]; });
  });
  warp_set.add_up(pivots);
  for (Real& pivot : pivots) pivot *= inverse_width;
  warp_set.for_each(first, read, [&](int channel, ThreadTile<Work> elements) {
    for_each_in_thread_tile([&](int second, int i) {
      Real deviation = channel + i < width ? elements[second][i] - pivots[second] : 0;
      moments[second] += deviation, moments[2 + second] += deviation * deviation;
    });
  });
  warp_set.add_up(moments);
  for (int i : {0, 1}) {
    Real mean = moments[i] * inverse_width, variance = moments[2 + i] * inverse_width - mean * mean;
    scales[i] = rsqrt(variance + Real(p.eps)), shifts[i] = -mean * scales[i];
    if (warp_set.channel() != 0) continue;
    auto term = [&](NormResult::Term which) -> Real& { return cursor.term(normed, which, i); };
    term(NormResult::kCentre) = pivots[i], term(NormResult::kScale) = scales[i];
    term(NormResult::kShift) = shifts[i];
  }
  warp_set.for_each(first, read, [&](int channel, ThreadTile<Work> elements) {
    auto gains = read_affine<Real>(normed, 0, channel),
         biases = read_affine<Real>(normed, 1, channel);
    for_each_in_thread_tile([&](int second, int i) {
      Real value = (elements[second][i] - pivots[second]) * scales[second] + shifts[second];
      elements[second][i] = value * gains[i] + biases[i];
    });
    cursor.write(normed.rows, channel, elements);
  });
}

template <class Work>
__global__ void __launch_bounds__(kThreads, gating_blocks_per_sm(sizeof(Work)))
    gate_kernel(const __grid_constant__ GateParams p) {
  wait_for_previous_kernel();
  GatingWarp<Work> warp(p.gating, p.splits);
  if (warp.is_idle()) return;
  for (int warp_tile = warp.split; warp_tile < p.band.warp_tiles(); warp_tile += p.splits) {
    Cursor<Work> cursor(p.band, warp_tile);
    auto inputs = warp.fetch(cursor);
    ThreadTile<Work> elements = cursor.read(p.residual, warp.channel);
    ThreadTile<Work> factors = cursor.read(p.dropout, warp.channel);
    warp.for_each(inputs, [&](int second, int i, auto terms) {
      if (p.dropout.data) terms.mask *= factors[second][i];
      elements[second][i] += terms.mask * terms.gate_value * terms.value;
    });
    cursor.write(p.out, warp.channel, elements);
  }
}

}  // namespace

const Entry& stack_entry(DType dtype) {
  return entry_for<true>(dtype, [](auto work) { return stack_kernel<decltype(work)>; });
}

const Entry& normalise_entry(DType dtype, int width) {
  return entry_for<true>(dtype, width, [](auto work, auto is_wide) {
    return normalise_kernel<decltype(work), decltype(is_wide)::value>;
  });
}

const Entry& gate_entry(DType dtype) {
  return entry_for<true>(dtype, [](auto work) { return gate_kernel<decltype(work)>; });
}

}  // namespace cudakern::pairwise
