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
  auto x = sweeper.trail(p.x);
  auto origins = sweeper.turns() ? x[0] : Bundle<Element, kWidth>{};
  Sum sums[kWidth] = {}, squares[kWidth] = {};
  sweeper.template for_each<(kWidth > 4 ? 12 : 16)>(x, [&](const auto& in) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Sum distance = in[0][i] - origins[i];
      sums[i] += distance, squares[i] += distance * distance;
    }
  });
  Moments<Sum> own[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    own[i] = Moments<Sum>::around(origins[i], sweeper.turns(), sums[i], squares[i]);
  sweeper.store_part(static_cast<Moments<Sum>*>(p.parts), own);
}

struct MergeParams {
  Parts parts;
  ChannelVector mean, variance, running_mean, running_variance;
  double momentum, count;
};

template <class Sum>
__global__ void __launch_bounds__(Parts::kThreads)
    merge_kernel(const __grid_constant__ MergeParams p) {
  auto fetch = [&](int channel) {
    return std::pair{read<Sum>(p.running_mean, channel, 0),
                     read<Sum>(p.running_variance, channel, 0)};
  };
  add_parts<Moments<Sum>>(p.parts, fetch,
                          [&](int channel, const Moments<Sum>& total, auto running) {
                            auto [mean, variance] = running;
                            Sum share = p.momentum, count = p.count;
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
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  Standard<Sum> standards[kWidth];
  sweeper.spread(standards, [&](int channel) { return Standard<Sum>::of(p.vectors, channel); });
  auto out = sweeper.trail(p.out);
  auto normalise = [&](const auto& in) {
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
    sweeper.template for_each<kLoads>(sweeper.trail(p.x, p.residual), normalise);
  } else {
    sweeper.template for_each<kLoads>(sweeper.trail(p.x), normalise);
  }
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
