// The backward pass of batch_norm_sweep. Its launches, with the optional ones in brackets, are:
// each block's partial sums, [a small kernel that adds them], [x's gradient in training].
#include "batch_norm/backward.cuh"

namespace cudakern::batch_norm {
namespace {

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sum_kernel(const __grid_constant__ SweepParams p) {
  using Sum = Real<Element>;
  SweepThread<Element, kWidth> thread(p.sweep);
  thread.prefetch_vectors(p.vectors);
  thread.prefetch(p.grad, p.x, p.residual);
  wait_for_previous_kernel();
  admit_next_kernel();
  Sums<Sum> sums[kWidth] = {};
  sum(p, thread, [&](int channel) { return ChannelNorm<Sum>::of(p.vectors, channel); }, sums);
  if (p.sums) thread.store_part(p.sums, sums);
}

struct TotalParams {
  Parts parts;
  Vectors vectors;
  VectorGradients gradients;
  void* totals;
};

template <class Sum>
__global__ void __launch_bounds__(Parts::kThreads)
    total_kernel(const __grid_constant__ TotalParams p) {
  auto fetch = [&](int channel) {
    return ChannelNorm<Sum>::of(p.vectors, channel).inverse_deviation;
  };
  add_parts<Sums<Sum>>(p.parts, fetch, [&](int channel, Sums<Sum> total, Sum inverse_deviation) {
    total = total.standardised(inverse_deviation);
    static_cast<Sums<Sum>*>(p.totals)[channel] = total;
    p.gradients.record(channel, total);
  });
}

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    input_kernel(const __grid_constant__ SweepParams p) {
  using Sum = Real<Element>;
  SweepThread<Element, kWidth> thread(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  correct(p, thread, [&](int channel) {
    Sums<Sum> total = static_cast<const Sums<Sum>*>(p.sums)[channel];
    return Correction<Sum>::of(ChannelNorm<Sum>::of(p.vectors, channel), total, p.count);
  });
}

}  // namespace

Launches plan_backward(const Norm& n, const Device& device) {
  Sweep sweep = Sweep::of(n).over(device);
  const Entry* entries = with_access(n.dtype, sweep, [](auto element, auto width) {
    using Element = decltype(element);
    static const Entry all[] = {Entry(sum_kernel<Element, width>),
                                Entry(total_kernel<Real<Element>>),
                                Entry(input_kernel<Element, width>)};
    return all;
  });
  Parts parts = Parts::of(sweep.parts, sweep.channels);
  int64_t row_bytes =
      sweep.channels * (n.dtype == DType::f64 ? sizeof(Sums<double>) : sizeof(Sums<float>));
  WorkspaceLayout workspace;
  int64_t parts_offset = workspace.reserve(parts.count * row_bytes),
          totals_offset = workspace.reserve(row_bytes);

  auto enqueue = [=](const Call& call) {
    auto params = SweepParams::first(n, sweep, call);
    if (n.has_totals()) params.sums = call.workspace + parts_offset;
    entries[0].launch(sweep.launch(), &params, call);
    if (!n.has_totals()) return;
    TotalParams total{parts, params.vectors, VectorGradients::of(n, call),
                      call.workspace + totals_offset};
    total.parts.data = params.sums;
    entries[1].launch(parts.launch(), &total, call);
    if (!n.is_training || !n.out) return;
    params = SweepParams::second(n, sweep, call, true);
    params.sums = total.totals;
    entries[2].launch(sweep.launch(), &params, call);
  };
  return {workspace.bytes(), enqueue};
}

}  // namespace cudakern::batch_norm
