// The kernel of Bands::normalise_back(): the gradient of a LayerNorm.
#include "pairwise/vector_io.cuh"

namespace cudakern::pairwise {
namespace {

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

}  // namespace

const Entry& norm_grad_entry(DType dtype, int width) {
  return entry_for<true>(dtype, width, [](auto work, auto is_wide) {
    return norm_grad_kernel<decltype(work), decltype(is_wide)::value>;
  });
}

}  // namespace cudakern::pairwise
