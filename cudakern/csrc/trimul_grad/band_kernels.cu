// The backward kernels that run between a band's GEMMs (pairwise/bands.hpp): the gradients of the
// gating, of LayerNorm, and of the mask.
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

  if (!p.sums.data) return;
  int64_t width = round_up(p.gating.width, kThreadChannels);
  Real* to = reinterpret_cast<Real*>(p.sums.data) + warp.channel +
             (p.band.index * p.splits + warp.split) * Sum::kSumCount * width;
#pragma unroll
  for (int i = 0; i < Sum::kSumCount * kThreadChannels; ++i) {
    Real sum = sums[i / kThreadChannels][i % kThreadChannels];
    for (int step : {4, 8, 16}) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 < 4 && warp.channel < width) {
      to[i / kThreadChannels * width + i % kThreadChannels] = sum;
    }
  }
}

/// A warp set takes every `warp_sets`-th warp tile. The rows are normalised again from their
/// source, since the gradient may cancel along them, and a rounded copy would then leave only
/// error.
template <class Work, bool kIsWide>
__global__ void __launch_bounds__(32 * kNormBlockWarps,
                                  kIsWide ? 1 : norm_grad_blocks_per_sm(sizeof(Work)))
    norm_grad_kernel(const __grid_constant__ NormGradParams p) {
  using Real = Real<Work>;
  struct Inputs {
    ThreadTile<Work> grad, normed;
  };
  const NormResult& normed = p.normed;
  int width = normed.from.width;
  WarpSet<kIsWide> warp_set(width);
  wait_for_previous_kernel();

  for (int warp_tile = warp_set.index; warp_tile < p.band.warp_tiles(); warp_tile += p.warp_sets) {
    Cursor<Work> cursor(p.band, warp_tile);
    auto term = [&](NormResult::Term which, int second) {
      return cursor.term(normed, which, second);
    };
    auto read = [&](int channel) {
      auto upstream = cursor.fetch(p.upstream, channel);
      cursor.prefetch(p.prior_grad, channel), cursor.prefetch(p.residual, channel);
      Real centres[2], scales[2], shifts[2];
      for (int i : {0, 1}) {
        centres[i] = term(NormResult::kCentre, i), scales[i] = term(NormResult::kScale, i);
        shifts[i] = term(NormResult::kShift, i);
      }
      Inputs inputs{{}, cursor.read(normed.from, channel)};
      inputs.grad = cursor.read(p.prior_grad, channel);
      for_each_in_thread_tile([&](int second, int i) {
        Real& value = inputs.normed[second][i];
        value = cursor.is_inside(second)
                    ? (value - centres[second]) * scales[second] + shifts[second]
                    : 0;
        inputs.grad[second][i] += upstream.pairs[second][i];
      });
      return inputs;
    };
    Inputs first = read(warp_set.channel());
    if (warp_tile + p.warp_sets < p.band.warp_tiles()) {
      Cursor<Work> next(p.band, warp_tile + p.warp_sets);
      next.prefetch(p.prior_grad, warp_set.channel());
      if (normed.from.kind == ChannelView::Kind::pair_tensor)
        next.prefetch(normed.from, warp_set.channel());
    }

    Real sums[4] = {};
    warp_set.for_each(first, read, [&](int channel, Inputs inputs) {
      auto gains = read_affine<Real>(normed, 0, channel);
      Real columns[2][kThreadChannels] = {};
      for_each_in_thread_tile([&](int second, int i) {
        Real grad = inputs.grad[second][i], value = inputs.normed[second][i];
        columns[0][i] += grad * value, columns[1][i] += grad;
        sums[second] += grad * gains[i], sums[2 + second] += grad * gains[i] * value;
      });
      if (!p.sums.data) return;
      int pitch = normed.rows.padded(), own = channel + threadIdx.x % 32 / 4;
      for (int row : {0, 1}) {
        Real sum = sum_over_quads(columns[row]);
        Real* to =
            reinterpret_cast<Real*>(p.sums.data) + (warp_set.index * 2 + row) * int64_t{pitch};
        if (own < pitch)
          accumulate(to + own, sum, p.band.index == 0 && warp_tile == warp_set.index);
      }
    });
    warp_set.add_up(sums);
    for (Real& sum : sums) sum *= Real(1) / width;
    warp_set.for_each(first, read, [&](int channel, Inputs inputs) {
      auto gains = read_affine<Real>(normed, 0, channel);
      ThreadTile<Work> elements = cursor.read(p.residual, channel);
      Real scales[] = {term(NormResult::kScale, 0), term(NormResult::kScale, 1)};
      for_each_in_thread_tile([&](int second, int i) {
        Real along = inputs.normed[second][i] * sums[2 + second] + sums[second];
        elements[second][i] += (inputs.grad[second][i] * gains[i] - along) * scales[second];
      });
      cursor.write(p.out, channel, elements);
    });
    __syncthreads();
  }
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

const Entry& norm_grad_entry(DType dtype, int width) {
  return entry_for(dtype, width, [](auto work, auto is_wide) {
    return norm_grad_kernel<decltype(work), decltype(is_wide)::value>;
  });
}

const Entry& mask_grad_entry(DType dtype) {
  return entry_for(dtype, [](auto work) { return mask_grad_kernel<decltype(work)>; });
}

}  // namespace cudakern::trimul_grad
