// The forward pass's steps: gather moments, record a channel's statistics, and normalise.
#pragma once

#include "batch_norm/sweep.cuh"
#include "core/moments.cuh"

namespace cudakern::batch_norm {

/// The moments of this thread's values.
template <class Element, int kWidth>
__device__ __forceinline__ void gather(const Sweeper<Element, kWidth>& sweeper, const Access& image,
                                       Moments<Real<Element>> (&own)[kWidth]) {
  using Sum = Real<Element>;
  auto x = sweeper.trail(image);
  auto origins = sweeper.turns() ? x[0] : Bundle<Element, kWidth>{};
  Sum sums[kWidth] = {}, squares[kWidth] = {};
  sweeper.template for_each<(kWidth > 4 ? 12 : 16)>(x, [&](const auto& in) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Sum distance = in[0][i] - origins[i];
      sums[i] += distance, squares[i] += distance * distance;
    }
  });
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    own[i] = Moments<Sum>::around(origins[i], sweeper.turns(), sums[i], squares[i]);
}

/// The batch's statistics and the running ones.
struct Statistics {
  ChannelVector mean, variance, running_mean, running_variance;
  double momentum, count;

  static Statistics of(const Norm& n, const Call& call) {
    return {n.mean.at(call),
            n.variance.at(call),
            n.running_mean.at(call),
            n.running_variance.at(call),
            n.momentum,
            double(n.shape().pixels())};
  }

  template <class Sum>
  __device__ __forceinline__ std::pair<Sum, Sum> running(int channel) const {
    return {read<Sum>(running_mean, channel, 0), read<Sum>(running_variance, channel, 0)};
  }

  template <class Sum>
  __device__ __forceinline__ void record(int channel, const Moments<Sum>& total,
                                         std::pair<Sum, Sum> running) const {
    Sum share = momentum, values = count;
    write(mean, channel, total.mean);
    write(variance, channel, total.squares / values);
    if (values < 2) return;
    write(running_mean, channel, (1 - share) * running.first + share * total.mean);
    write(running_variance, channel,
          (1 - share) * running.second + share * (total.squares / (values - 1)));
  }
};

struct NormaliseParams {
  Sweep sweep;
  Access x, residual, out;
  Vectors vectors;
  Activation activation;

  static NormaliseParams of(const Norm& n, const Sweep& sweep, const Call& call, bool backwards) {
    return {sweep,
            sweep.access(n.x, call, backwards),
            sweep.access(n.residual, call, backwards),
            sweep.access(n.out, call, backwards),
            n.vectors(call),
            n.activation};
  }
};

/// `standard_of(channel)` gives a Standard.
template <class Element, int kWidth, class StandardOf>
__device__ __forceinline__ void normalise(const NormaliseParams& p,
                                          const Sweeper<Element, kWidth>& sweeper,
                                          StandardOf&& standard_of) {
  using Sum = Real<Element>;
  Standard<Sum> standards[kWidth];
  sweeper.spread(standards, standard_of);
  auto out = sweeper.trail(p.out);
  auto apply = [&](const auto& in) {
    Sum values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] = (in[0][i] - standards[i].mean) * standards[i].scale + standards[i].bias;
      if constexpr (sizeof(in) > sizeof(in[0])) values[i] += in[1][i];
    }
    out[0] = activate<Element>(p.activation, values);
    out.advance();
  };
  constexpr int kLoads = kWidth > 4 ? 8 : 12;
  if (p.residual.data) {
    sweeper.template for_each<kLoads>(sweeper.trail(p.x, p.residual), apply);
  } else {
    sweeper.template for_each<kLoads>(sweeper.trail(p.x), apply);
  }
}

}  // namespace cudakern::batch_norm
