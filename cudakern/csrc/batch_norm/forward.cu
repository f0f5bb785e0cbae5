// The forward pass of batch_norm_sweep. Its launches, with the optional ones in brackets, are:
// [gather each block's moments], [merge them and update the running statistics], normalise. The
// last runs backwards through the tensor, since what was read or written last is still in L2.
#include "batch_norm/forward.cuh"

namespace cudakern::batch_norm {
namespace {

struct GatherParams {
  Sweep sweep;
  Access x;
  void* parts;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gather_kernel(const __grid_constant__ GatherParams p) {
  SweepThread<Element, kWidth> thread(p.sweep);
  thread.prefetch(p.x);
  wait_for_previous_kernel();
  admit_next_kernel();
  Moments<Real<Element>> own[kWidth];
  gather(thread, p.x, own);
  thread.store_part(p.parts, own);
}

struct MergeParams {
  Parts parts;
  Statistics statistics;
};

template <class Sum>
__global__ void __launch_bounds__(Parts::kThreads)
    merge_kernel(const __grid_constant__ MergeParams p) {
  add_parts<Moments<Sum>>(
      p.parts, [&](int channel) { return p.statistics.running<Sum>(channel); },
      [&](int channel, const Moments<Sum>& total, auto running) {
        p.statistics.record(channel, total, running);
      });
}

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    normalise_kernel(const __grid_constant__ NormaliseParams p) {
  SweepThread<Element, kWidth> thread(p.sweep);
  thread.prefetch_vectors(p.vectors);
  thread.prefetch(p.x, p.residual);
  wait_for_previous_kernel();
  admit_next_kernel();
  normalise(p, thread,
            [&](int channel) { return ChannelNorm<Real<Element>>::of(p.vectors, channel); });
}

}  // namespace

Launches plan_forward(const Norm& n, const Device& device) {
  Sweep sweep = Sweep::of(n).over(device);
  const Entry* entries = with_access(n.dtype, sweep, [](auto element, auto width) {
    using Element = decltype(element);
    static const Entry all[] = {Entry(gather_kernel<Element, width>),
                                Entry(merge_kernel<Real<Element>>),
                                Entry(normalise_kernel<Element, width>)};
    return all;
  });
  bool gathers = n.has_totals();
  Parts parts = Parts::of(gathers ? sweep.parts : n.parts, sweep.channels);
  int64_t part_bytes = n.dtype == DType::f64 ? sizeof(Moments<double>) : sizeof(Moments<float>);

  return {gathers * part_bytes * parts.count * parts.channels, [=](const Call& call) {
            if (gathers) {
              GatherParams params{sweep, sweep.access(n.x, call), call.workspace};
              entries[0].launch(sweep.launch(), &params, call);
            }
            if (n.is_training) {
              MergeParams params{parts, Statistics::of(n, call)};
              params.parts.data = gathers ? call.workspace : call.tensors[n.moments];
              entries[1].launch(parts.launch(), &params, call);
            }
            auto params = NormaliseParams::of(n, sweep, call, true);
            entries[2].launch(sweep.launch(), &params, call);
          }};
}

}  // namespace cudakern::batch_norm
