// The kernel of hidden.hpp. A warp takes one group of channels, in every `splits`-th warp tile.
#include "core/activation.cuh"
#include "pairwise/vector_io.cuh"
#include "pairwise_grad/hidden.hpp"

namespace cudakern::pairwise_grad {
namespace {

template <class Work>
__global__ void __launch_bounds__(32 * kBandWarps, gating_blocks_per_sm(sizeof(Work)))
    hidden_kernel(const __grid_constant__ HiddenParams p) {
  using Real = Real<Work>;
  using Flat = Real[2 * kThreadChannels];
  wait_for_previous_kernel();
  int groups = ceil_div(p.width, kGroupChannels), split = warp_of_grid() / groups;
  int channel = thread_channel(warp_of_grid() % groups);
  if (split >= p.splits) return;
  Real sums[HiddenParams::kSumCount][kThreadChannels] = {};
  for (int warp_tile = split; warp_tile < p.band.warp_tiles(); warp_tile += p.splits) {
    Cursor<Work> cursor(p.band, warp_tile);
    auto gates = cursor.fetch(p.gate, channel);
    ThreadTile<Work> values = cursor.read(p.value, channel),
                     grad = cursor.read(p.upstream, channel);
    for (int second : {0, 1}) {
      if (!p.mask.data) break;
      Real mask = read<Real>(p.mask, cursor.offset(p.mask, second));
      for (Real& each : grad.values[second]) each *= mask;
    }
    if (p.gate.data) {
      ThreadTile<Work> activated, gate_grad;
      for_each_in_thread_tile([&](int second, int i) {
        if (!p.value.data) values[second][i] = 1;
        activated[second][i] = gates.pairs[second][i];
        gate_grad[second][i] = grad[second][i] * values[second][i];
      });
      Flat& flat = reinterpret_cast<Flat&>(activated);
      apply_derivative<Work>(p.activation, flat, reinterpret_cast<Flat&>(gate_grad));
      apply_curved<Work>(p.activation, flat);
      for_each_in_thread_tile([&](int second, int i) {
        Real own = clamp(p.activation, activated[second][i]);
        values[second][i] *= own, grad[second][i] *= own;
        sums[HiddenParams::kOfGate][i] += gate_grad[second][i];
      });
      cursor.write(p.gate_grad, channel, gate_grad);
      cursor.write(p.hidden, channel, values);
    }
    for_each_in_thread_tile(
        [&](int second, int i) { sums[HiddenParams::kOfValue][i] += grad[second][i]; });
    cursor.write(p.value_grad, channel, grad);
  }
  write_column_sums(p.sums, p.band.index * p.splits + split, p.width, channel, sums);
}

}  // namespace

const Entry& hidden_entry(DType dtype) {
  return entry_for<true>(dtype, [](auto work) { return hidden_kernel<decltype(work)>; });
}

}  // namespace cudakern::pairwise_grad
