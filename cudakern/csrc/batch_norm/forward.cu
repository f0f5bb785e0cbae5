// The forward pass: [gather each block's moments, merge them and update the running statistics],
// and normalise. The last runs backwards, since what was read or written last is still in L2.
#include "batch_norm/sweep.cuh"
#include "core/moments.cuh"

namespace cudakern::batch_norm {
namespace {

constexpr int kBlocksPerSm = 2;

struct GatherParams {
  Sweep sweep;
  Access x;
  void* parts;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gather_kernel(const __grid_constant__ GatherParams p) {
  using Sum = Real<Element>;
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  int count = 0;
  Sum origins[kWidth] = {}, sums[kWidth] = {}, squares[kWidth] = {};
  sweeper.template for_each<(kWidth > 1 ? 8 : 16)>([&](auto spot) { return sweeper.at(p.x, spot); },
                                                   [&](auto, auto x) {
#pragma unroll
                                                     for (int i = 0; i < kWidth; ++i) {
                                                       if (count == 0) origins[i] = x[i];
                                                       Sum distance = x[i] - origins[i];
                                                       sums[i] += distance,
                                                           squares[i] += distance * distance;
                                                     }
                                                     ++count;
                                                   });
  sweeper.store_part(static_cast<Moments<Sum>*>(p.parts), [&](int i) {
    return Moments<Sum>::around(origins[i], count, sums[i], squares[i]);
  });
}

struct MergeParams {
  Parts parts;
  ChannelVector mean, variance, running_mean, running_variance;
  double momentum, count;
};

template <class Sum>
__global__ void __launch_bounds__(Parts::kThreads)
    merge_kernel(const __grid_constant__ MergeParams p) {
  add_parts<Moments<Sum>>(p.parts, [&](int channel, const Moments<Sum>& total) {
    Sum share = p.momentum, count = p.count;
    Sum mean = read<Sum>(p.running_mean, channel, 0),
        variance = read<Sum>(p.running_variance, channel, 0);
    write(p.mean, channel, total.mean);
    write(p.variance, channel, total.squares / count);
    if (count < 2) return;
    write(p.running_mean, channel, (1 - share) * mean + share * total.mean);
    write(p.running_variance, channel,
          (1 - share) * variance + share * (total.squares / (count - 1)));
  });
}

struct NormaliseParams {
  Sweep sweep;
  Access x, residual, out;
  Vectors vectors;
  Activation activation;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    normalise_kernel(const __grid_constant__ NormaliseParams p) {
  using Sum = Real<Element>;
  struct Fetched {
    Bundle<Element, kWidth> x, residual;
  };
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  Standard<Sum> standards[kWidth];
  sweeper.spread(standards, [&](int channel) { return Standard<Sum>::of(p.vectors, channel); });
  sweeper.template for_each<(kWidth > 1 ? 6 : 12)>(
      [&](auto spot) { return Fetched{sweeper.at(p.x, spot), sweeper.load(p.residual, spot)}; },
      [&](auto spot, const Fetched& in) {
        Sum values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          values[i] = (in.x[i] - standards[i].mean) * standards[i].scale + standards[i].bias +
                      in.residual[i];
        }
        sweeper.at(p.out, spot) = activate<Element>(p.activation, values);
      });
}

}  // namespace

Launches plan_forward(const Norm& n, const Device& device) {
  Sweep sweep = Sweep::of(n).over(device, kBlocksPerSm);
  const Entry* entries = with_access(n.dtype, sweep, [](auto element, auto width) {
    using Element = decltype(element);
    static const Entry all[] = {Entry(gather_kernel<Element, width>),
                                Entry(merge_kernel<Real<Element>>),
                                Entry(normalise_kernel<Element, width>)};
    return all;
  });
  bool gathers = n.is_training && n.moments < 0;
  Parts parts = Parts::of(gathers ? sweep.parts : n.parts, sweep.channels);
  int64_t part_bytes = n.dtype == DType::f64 ? sizeof(Moments<double>) : sizeof(Moments<float>);

  return {gathers * part_bytes * parts.count * parts.channels, [=](const Call& call) {
            if (gathers) {
              GatherParams params{sweep, sweep.access(n.x, call), call.workspace};
              entries[0].launch(sweep.launch(), &params, call);
            }
            if (n.is_training) {
              MergeParams params{parts,
                                 n.mean.at(call),
                                 n.variance.at(call),
                                 n.running_mean.at(call),
                                 n.running_variance.at(call),
                                 n.momentum,
                                 double(n.shape().pixels())};
              params.parts.data = gathers ? call.workspace : call.tensors[n.moments];
              entries[1].launch(parts.launch(), &params, call);
            }
            NormaliseParams params{sweep,
                                   sweep.access(n.x, call, true),
                                   sweep.access(n.residual, call, true),
                                   sweep.access(n.out, call, true),
                                   n.vectors(call),
                                   n.activation};
            entries[2].launch(sweep.launch(), &params, call);
          }};
}

}  // namespace cudakern::batch_norm
