// The backward pass. With g = grad * the activation's slope, which is also the residual's gradient:
//
//   bias's = sum(g)      weight's = sum(g * (x - mean)) / deviation
//   x's = scale * (g - [bias's / count + (x - mean) / deviation * weight's / count, in training])
//
// One sweep makes each block's sums, a small kernel adds them, and in training a second sweep makes
// x's. The activation's input is worked out again from x, so the forward pass's result need not be
// kept.
#include "batch_norm/sweep.cuh"

namespace cudakern::batch_norm {
namespace {

constexpr int kBlocksPerSm = 2;

template <class Real>
struct alignas(2 * sizeof(Real)) Sums {
  Real plain, weighted;
  __device__ Sums operator+(const Sums& other) const {
    return {plain + other.plain, weighted + other.weighted};
  }
};

struct SweepParams {
  Sweep sweep;
  Access grad, x, residual, residual_grad, x_grad;
  Vectors vectors;
  Activation activation;
  void* sums;  // the first sweep's parts, or the second's totals
  double count;
};

/// Calls `use(g, x - mean)` at each of a thread's places.
template <class Element, int kWidth, class Constants, class Use>
__device__ __forceinline__ void for_each_gradient(const SweepParams& p,
                                                  const Sweeper<Element, kWidth>& sweeper,
                                                  const Constants (&constants)[kWidth], Use&& use) {
  auto unpack = [&](const auto& in) {
    constexpr int kImages = sizeof(in) / sizeof(in[0]);
    Real<Element> g[kWidth], centred[kWidth] = {}, values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      g[i] = in[0][i];
      if constexpr (kImages > 1) centred[i] = in[1][i] - constants[i].mean;
      values[i] = centred[i] * constants[i].scale + constants[i].bias;
      if constexpr (kImages > 2) values[i] += in[2][i];
    }
    if constexpr (kImages > 1) apply_slope<Element>(p.activation, values, g);
    use(g, centred);
  };
  constexpr int kLoads = kWidth > 4 ? 6 : 12;
  if (p.residual.data) {
    sweeper.template for_each<kLoads>(sweeper.trail(p.grad, p.x, p.residual), unpack);
  } else if (p.x.data) {
    sweeper.template for_each<kLoads>(sweeper.trail(p.grad, p.x), unpack);
  } else {
    sweeper.template for_each<kLoads>(sweeper.trail(p.grad), unpack);
  }
}

/// With fixed statistics, x's gradient needs no sums, and is made here too.
template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sum_kernel(const __grid_constant__ SweepParams p) {
  using Sum = Real<Element>;
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  Standard<Sum> standards[kWidth];
  sweeper.spread(standards, [&](int channel) { return Standard<Sum>::of(p.vectors, channel); });
  Sums<Sum> sums[kWidth] = {};
  auto out = sweeper.trail(p.residual_grad, p.x_grad);
  for_each_gradient(p, sweeper, standards, [&](Sum(&g)[kWidth], const Sum(&centred)[kWidth]) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i].plain += g[i], sums[i].weighted += g[i] * centred[i];
    if (!p.residual_grad.data && !p.x_grad.data) return;
    if (p.residual_grad.data) out[0] = Bundle<Element, kWidth>::round(g);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) g[i] *= standards[i].scale;
    if (p.x_grad.data) out[1] = Bundle<Element, kWidth>::round(g);
    out.advance();
  });
  if (p.sums) sweeper.store_part(static_cast<Sums<Sum>*>(p.sums), sums);
}

struct TotalParams {
  Parts parts;
  Vectors vectors;
  ChannelVector weight_grad, bias_grad;
  void* totals;
};

template <class Sum>
__global__ void __launch_bounds__(Parts::kThreads)
    total_kernel(const __grid_constant__ TotalParams p) {
  auto fetch = [&](int channel) { return Standard<Sum>::of(p.vectors, channel).inverse_deviation; };
  add_parts<Sums<Sum>>(p.parts, fetch, [&](int channel, Sums<Sum> total, Sum inverse_deviation) {
    if (total.weighted != 0) total.weighted *= inverse_deviation;  // an empty batch has none
    static_cast<Sums<Sum>*>(p.totals)[channel] = total;
    write(p.weight_grad, channel, total.weighted);
    write(p.bias_grad, channel, total.plain);
  });
}

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    input_kernel(const __grid_constant__ SweepParams p) {
  using Sum = Real<Element>;
  struct Constants {
    Sum mean, scale, bias, level, tilt;
  } constants[kWidth];
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  sweeper.spread(constants, [&](int channel) {
    Sums<Sum> total = static_cast<const Sums<Sum>*>(p.sums)[channel];
    auto [mean, inverse, scale, bias] = Standard<Sum>::of(p.vectors, channel);
    return Constants{mean, scale, bias, total.plain / Sum(p.count),
                     total.weighted / Sum(p.count) * inverse};
  });
  auto out = sweeper.trail(p.x_grad);
  for_each_gradient(p, sweeper, constants, [&](Sum(&g)[kWidth], const Sum(&centred)[kWidth]) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      g[i] = (g[i] - constants[i].level - centred[i] * constants[i].tilt) * constants[i].scale;
    out[0] = Bundle<Element, kWidth>::round(g);
    out.advance();
  });
}

}  // namespace

Launches plan_backward(const Norm& n, const Device& device) {
  Sweep sweep = Sweep::of(n).over(device, kBlocksPerSm);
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
  bool wants_totals = n.weight_grad || n.bias_grad || (n.is_training && n.out);

  auto enqueue = [=](const Call& call) {
    bool is_activated = n.activation.kind != Activation::none;
    auto access = [&](const Norm::Slot& slot, bool is_needed = true, bool backwards = false) {
      return is_needed ? sweep.access(slot, call, backwards) : Access{};
    };
    SweepParams params{sweep,
                       access(n.grad),
                       access(n.x, is_activated || n.is_training || n.weight_grad),
                       access(n.residual, is_activated),
                       access(n.residual_grad),
                       access(n.out, !n.is_training),
                       n.vectors(call),
                       n.activation,
                       wants_totals ? call.workspace + parts_offset : nullptr,
                       double(n.shape().pixels())};
    entries[0].launch(sweep.launch(), &params, call);
    if (!wants_totals) return;
    TotalParams total{parts, params.vectors, n.weight_grad.at(call), n.bias_grad.at(call),
                      call.workspace + totals_offset};
    total.parts.data = params.sums;
    entries[1].launch(parts.launch(), &total, call);
    if (!n.is_training || !n.out) return;

    // Where g has been stored, reading it saves a tensor.
    if (n.residual_grad) params.activation = Activation::of({});
    params.grad = access(n.residual_grad ? n.residual_grad : n.grad, true, true);
    params.x = access(n.x, true, true), params.x_grad = access(n.out, true, true);
    params.residual = access(n.residual, is_activated && !n.residual_grad, true);
    params.sums = total.totals;
    entries[2].launch(sweep.launch(), &params, call);
  };
  return {workspace.bytes(), enqueue};
}

}  // namespace cudakern::batch_norm
