// The kernel of hidden.hpp. A warp takes one group of channels, in every `splits`-th warp tile.
#include "core/activation.cuh"
#include "pairwise/vector_io.cuh"
#include "pairwise_grad/hidden.hpp"

namespace cudakern::pairwise_grad {
namespace {

/// Replaces the gates by their activations, and multiplies `grads` by the slopes.
template <class Work, int kCount>
__device__ void differentiate(const Activation& activation, Real<Work> (&gates)[kCount],
                              Real<Work> (&grads)[kCount]) {
  bool is_silu = activation.kind == Activation::silu;
  if (sizeof(Work) == 2 && (is_silu || activation.kind == Activation::sigmoid)) {  // the usual two
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // From the smaller tail, so that neither end loses precision.
      float x = gates[i], tail = fast_exp2(fabsf(x) * float(-M_LOG2E)),
            larger = __fdividef(1, 1 + tail);
      float gate = x < 0 ? tail * larger : larger, slope = tail * larger * larger;
      gates[i] = is_silu ? x * gate : gate, grads[i] *= is_silu ? gate + x * slope : slope;
    }
    return;
  }
  apply_derivative<Work>(activation, gates, grads);
  apply_curved<Work>(activation, gates);
#pragma unroll
  for (auto& each : gates) each = clamp(activation, each);
}

/// An input's thread tile. A band's matrix is loaded a tile ahead, and any other is prefetched.
template <class Work>
class Ahead {
 public:
  __device__ Ahead(const ChannelView& of, int channel) : of_(of), channel_(channel) {}

  __device__ void request(const Cursor<Work>& cursor) {
    if (is_band()) {
      bits_ = cursor.fetch(of_, channel_);
    } else {
      cursor.prefetch(of_, channel_);
    }
  }

  __device__ ThreadTile<Work> take(const Cursor<Work>& cursor) const {
    if (!is_band()) return cursor.read(of_, channel_);
    ThreadTile<Work> found;
    for_each_in_thread_tile([&](int second, int i) { found[second][i] = bits_.pairs[second][i]; });
    return found;
  }

 private:
  __device__ bool is_band() const { return of_.kind == ChannelView::Kind::band; }

  const ChannelView& of_;
  int channel_;
  typename Cursor<Work>::template Bits<> bits_;
};

template <class Work>
__global__ void __launch_bounds__(32 * kBandWarps, gating_blocks_per_sm(sizeof(Work)))
    hidden_kernel(const __grid_constant__ HiddenParams p) {
  using Real = Real<Work>;
  using Flat = Real[2 * kThreadChannels];
  wait_for_previous_kernel();
  int groups = ceil_div(p.width, kGroupChannels), split = warp_of_grid() / groups;
  int channel = thread_channel(warp_of_grid() % groups);
  if (split >= p.splits) return;
  Ahead<Work> gate(p.gate, channel), value(p.value, channel), upstream(p.upstream, channel);
  auto request = [&](int warp_tile) {
    if (warp_tile >= p.band.warp_tiles()) return;
    Cursor<Work> cursor(p.band, warp_tile);
    gate.request(cursor), value.request(cursor), upstream.request(cursor);
  };
  request(split);
  Real sums[HiddenParams::kSumCount][kThreadChannels] = {};
  for (int warp_tile = split; warp_tile < p.band.warp_tiles(); warp_tile += p.splits) {
    Cursor<Work> cursor(p.band, warp_tile);
    ThreadTile<Work> gates = gate.take(cursor), values = value.take(cursor),
                     grad = upstream.take(cursor);
    request(warp_tile + p.splits);
    for (int second : {0, 1}) {
      if (!p.mask.data) break;
      Real mask = read<Real>(p.mask, cursor.offset(p.mask, second));
      for (Real& each : grad.values[second]) each *= mask;
    }
    if (p.gate.data) {
      ThreadTile<Work> gate_grad;
      for_each_in_thread_tile([&](int second, int i) {
        if (!p.value.data) values[second][i] = 1;
        gate_grad[second][i] = grad[second][i] * values[second][i];
      });
      differentiate<Work>(p.activation, reinterpret_cast<Flat&>(gates),
                          reinterpret_cast<Flat&>(gate_grad));
      for_each_in_thread_tile([&](int second, int i) {
        values[second][i] *= gates[second][i], grad[second][i] *= gates[second][i];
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
