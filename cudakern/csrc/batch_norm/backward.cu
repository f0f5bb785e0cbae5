// The backward pass. With g = grad * the activation's slope, which is also the residual's gradient:
//
//   bias's = sum(g)      weight's = sum(g * (x - mean)) / deviation
//   x's = scale * (g - [bias's / count + (x - mean) / deviation * weight's / count, in training])
//
// One sweep makes each block's sums, a small kernel adds them, and a second sweep makes x's. The
// activation's input is worked out again from x, so the forward pass's result need not be kept.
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
  Access grad, x, residual, out;
  Vectors vectors;
  Activation activation;
  void* sums;  // the first sweep's parts; for the second their totals, or null
  double count;
};

template <class Element, int kWidth>
struct Inputs {
  using Sum = Real<Element>;
  using Sweeper = batch_norm::Sweeper<Element, kWidth>;
  typename Sweeper::Values grad, x, residual;

  static __device__ __forceinline__ Inputs at(const SweepParams& p, const Sweeper& sweeper,
                                              typename Sweeper::Spot spot) {
    return {sweeper.at(p.grad, spot), sweeper.load(p.x, spot), sweeper.load(p.residual, spot)};
  }

  template <class Constants>
  __device__ __forceinline__ void unpack(const Activation& activation,
                                         const Constants (&constants)[kWidth], Sum (&g)[kWidth],
                                         Sum (&centred)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) g[i] = grad[i], centred[i] = x[i] - constants[i].mean;
    if (activation.kind == Activation::none) return;
    Sum values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      values[i] = centred[i] * constants[i].scale + constants[i].bias + residual[i];
    apply_slope<Element>(activation, values, g);
  }
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sum_kernel(const __grid_constant__ SweepParams p) {
  using Sum = Real<Element>;
  using In = Inputs<Element, kWidth>;
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  Standard<Sum> standards[kWidth];
  sweeper.spread(standards, [&](int channel) { return Standard<Sum>::of(p.vectors, channel); });
  Sums<Sum> sums[kWidth] = {};
  sweeper.template for_each<(kWidth > 1 ? 3 : 8)>(
      [&](auto spot) { return In::at(p, sweeper, spot); },
      [&](auto spot, const In& in) {
        Sum g[kWidth], centred[kWidth];
        in.unpack(p.activation, standards, g, centred);
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          sums[i].plain += g[i], sums[i].weighted += g[i] * centred[i];
        if (p.out.data) sweeper.at(p.out, spot) = Bundle<Element, kWidth>::round(g);
      });
  sweeper.store_part(static_cast<Sums<Sum>*>(p.sums), [&](int i) { return sums[i]; });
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
  add_parts<Sums<Sum>>(p.parts, [&](int channel, Sums<Sum> total) {
    // An empty batch has no deviation, and gradients of zero.
    if (total.weighted != 0)
      total.weighted *= Standard<Sum>::of(p.vectors, channel).inverse_deviation;
    static_cast<Sums<Sum>*>(p.totals)[channel] = total;
    write(p.weight_grad, channel, total.weighted);
    write(p.bias_grad, channel, total.plain);
  });
}

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    input_kernel(const __grid_constant__ SweepParams p) {
  using Sum = Real<Element>;
  using In = Inputs<Element, kWidth>;
  struct Constants {
    Sum mean, scale, bias, level, tilt;
  } constants[kWidth];
  Sweeper<Element, kWidth> sweeper(p.sweep);
  wait_for_previous_kernel();
  admit_next_kernel();
  sweeper.spread(constants, [&](int channel) {
    Sums<Sum> total = p.sums ? static_cast<const Sums<Sum>*>(p.sums)[channel] : Sums<Sum>{};
    auto [mean, inverse, scale, bias] = Standard<Sum>::of(p.vectors, channel);
    return Constants{mean, scale, bias, total.plain / Sum(p.count),
                     total.weighted / Sum(p.count) * inverse};
  });
  sweeper.template for_each<(kWidth > 1 ? 3 : 8)>(
      [&](auto spot) { return In::at(p, sweeper, spot); },
      [&](auto spot, const In& in) {
        Sum g[kWidth], centred[kWidth];
        in.unpack(p.activation, constants, g, centred);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (p.sums) g[i] -= constants[i].level + centred[i] * constants[i].tilt;
          g[i] *= constants[i].scale;
        }
        sweeper.at(p.out, spot) = Bundle<Element, kWidth>::round(g);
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

  return {workspace.bytes(), [=](const Call& call) {
            SweepParams params{sweep,
                               sweep.access(n.grad, call),
                               sweep.access(n.x, call),
                               sweep.access(n.residual, call),
                               sweep.access(n.residual_grad, call),
                               n.vectors(call),
                               n.activation,
                               call.workspace + parts_offset,
                               double(n.shape().pixels())};
            if (wants_totals || n.residual_grad) entries[0].launch(sweep.launch(), &params, call);
            if (wants_totals) {
              TotalParams total{parts, params.vectors, n.weight_grad.at(call), n.bias_grad.at(call),
                                call.workspace + totals_offset};
              total.parts.data = params.sums;
              entries[1].launch(parts.launch(), &total, call);
            }
            if (!n.out) return;
            // Where g has been stored, reading it saves a tensor.
            if (n.residual_grad) params.activation = Activation::of({});
            bool is_activated = params.activation.kind != Activation::none;
            params.grad = sweep.access(n.residual_grad ? n.residual_grad : n.grad, call, true);
            params.x = n.is_training || is_activated ? sweep.access(n.x, call, true) : Access{};
            params.residual = is_activated ? sweep.access(n.residual, call, true) : Access{};
            params.out = sweep.access(n.out, call, true);
            params.sums = n.is_training ? call.workspace + totals_offset : nullptr;
            entries[2].launch(sweep.launch(), &params, call);
          }};
}

}  // namespace cudakern::batch_norm
