// The backward kernels that run between a band's GEMMs (pairwise/bands.hpp): the gradients of the
// gating and of the mask.
#include "pairwise/vector_io.cuh"
#include "trimul_grad/composed.hpp"

namespace cudakern::trimul_grad {
namespace {

constexpr int kThreads = 32 * kBandWarps;

template <class Work>
__global__ void __launch_bounds__(kThreads, gating_blocks_per_sm(sizeof(Work)))
    gate_grad_kernel(const __grid_constant__ GateGradParams p) {
  using Real = Real<Work>;
  using Sum = GateGradParams::Sum;
  wait_for_previous_kernel();
  GatingWarp<Work> warp(p.gating, p.splits);
  if (warp.is_idle()) return;
  Real sums[Sum::kSumCount][kThreadChannels] = {};
  for (int warp_tile = warp.split; warp_tile < p.band.warp_tiles(); warp_tile += p.splits) {
    Cursor<Work> cursor(p.band, warp_tile);
    auto inputs = warp.fetch(cursor);
    ThreadTile<Work> grad = cursor.read(p.upstream, warp.channel), gate_grad;
    Real of_mask[2] = {};
    warp.for_each(inputs, [&](int second, int i, auto terms) {
      Real gated = grad[second][i] * terms.gate_value, of_value = gated * terms.mask;
      of_mask[second] += gated * terms.value;
      grad[second][i] = of_value;
      gate_grad[second][i] = of_value * terms.value * (1 - terms.gate_value);
      sums[Sum::kBias][i] += of_value;
      sums[Sum::kGateBias][i] += gate_grad[second][i];
    });
    cursor.write(p.value_grad, warp.channel, grad);
    cursor.write(p.gate_grad, warp.channel, gate_grad);
    if (!p.mask_terms.data) continue;
    Real* terms = reinterpret_cast<Real*>(p.mask_terms.data) + warp.group * p.band.pairs();
    for (int i : {0, 1}) {
      Real term = sum_over_lanes<4>(of_mask[i]);
      if (threadIdx.x % 4 == 0) terms[cursor.in_band(i)] = term;
    }
  }

  write_column_sums(p.sums, p.band.index * p.splits + warp.split, p.gating.width, warp.channel,
                    sums);
}

template <class Work>
__global__ void __launch_bounds__(kThreads)
    mask_grad_kernel(const __grid_constant__ MaskGradParams p) {
  using Real = Real<Work>;
  Cursor<Work> cursor(p.band, warp_of_grid());
  wait_for_previous_kernel();
  for (int second : {0, 1}) {
    const Real* terms = reinterpret_cast<Real*>(p.terms.data) + cursor.in_band(second);
    Real sum = 0;
    for (int i = threadIdx.x % 4; i < p.groups; i += 4) sum += terms[i * p.band.pairs()];
    sum = sum_over_lanes<4>(sum);
    if (threadIdx.x % 4 == 0 && cursor.is_inside(second)) {
      *reinterpret_cast<Real*>(p.out.data + cursor.offset(p.out, second)) = sum;
    }
  }
}

}  // namespace

const Entry& gate_grad_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return gate_grad_kernel<decltype(work)>; });
}

const Entry& mask_grad_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return mask_grad_kernel<decltype(work)>; });
}

}  // namespace cudakern::trimul_grad
