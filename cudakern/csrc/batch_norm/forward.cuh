// The device code of the forward pass, which both variants use. It gathers moments, stores a
// channel's statistics, and normalises.
#pragma once

#include "batch_norm/sweep.cuh"
#include "core/moments.cuh"

namespace cudakern::batch_norm {

/// The moments of this thread's values. They are summed in short runs, each around its first value,
/// so that the error does not grow with their number, even if that value is an outlier.
template <class Element, int kWidth>
__device__ __forceinline__ void gather(const SweepThread<Element, kWidth>& thread,
                                       const Access& image, Moments<Real<Element>> (&own)[kWidth]) {
  using Sum = Real<Element>;
  constexpr int kRun = 48;
  auto x = thread.iterator(image);
  auto run = [&](auto loads, int count, auto keep) {
    static_assert(kRun % loads.value == 0, "for_next() advances by whole rounds of loads");
    auto origins = count ? x[0] : AlignedVector<Element, kWidth>{};
    Sum sums[kWidth] = {}, squares[kWidth] = {};
    thread.template for_next<loads.value>(count, x, [&](const auto& in) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Sum distance = in[0][i] - origins[i];
        sums[i] += distance, squares[i] += distance * distance;
      }
    });
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      keep(own[i], Moments<Sum>::around(origins[i], count, sums[i], squares[i]));
  };
  // The first run has no moments to hold, and so the registers for more loads.
  run(std::integral_constant<int, (kWidth > 4 ? 12 : 16)>{}, min(thread.iterations(), kRun),
      [](auto& total, const auto& found) { total = found; });
#pragma unroll 1
  for (int done = kRun; done < thread.iterations(); done += kRun) {
    run(std::integral_constant<int, (kWidth > 4 ? 8 : 16)>{}, min(thread.iterations() - done, kRun),
        [&](auto& total, const auto& found) {
          total.count = done;  // the same for all, which saves registers
          total = total + found;
        });
  }
#pragma unroll
  for (auto& each : own) each.count = thread.iterations();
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

/// `norm_of(channel)` gives a ChannelNorm.
template <class Element, int kWidth, class NormOf>
__device__ __forceinline__ void normalise(const NormaliseParams& p,
                                          const SweepThread<Element, kWidth>& thread,
                                          NormOf&& norm_of) {
  using Sum = Real<Element>;
  ChannelNorm<Sum> channel_norms[kWidth];
  thread.load_constants(channel_norms, norm_of);
  auto out = thread.iterator(p.out);
  auto apply = [&](const auto& in) {
    Sum values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      values[i] =
          (in[0][i] - channel_norms[i].mean) * channel_norms[i].scale + channel_norms[i].bias;
      if constexpr (sizeof(in) > sizeof(in[0])) values[i] += in[1][i];
    }
    out[0] = activate<Element>(p.activation, values);
    out.advance();
  };
  constexpr int kLoads = kWidth > 4 ? 8 : 12;
  if (p.residual.data) {
    thread.template for_each<kLoads>(thread.iterator(p.x, p.residual), apply);
  } else {
    thread.template for_each<kLoads>(thread.iterator(p.x), apply);
  }
}

}  // namespace cudakern::batch_norm
