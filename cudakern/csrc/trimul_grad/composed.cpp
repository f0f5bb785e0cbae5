// Plans trimul_grad_composed, and the steps that the sliced variant shares with it.
#include "trimul_grad/composed.hpp"

namespace cudakern::trimul_grad {
namespace {

int mask_groups(const Gradient& g) { return 2 * ceil_div(g.h, kGroupChannels); }

/// Adds the steps of a stage's backward pass to the bands.
class Backward {
 public:
  Backward(const Gradient& gradient, StageBands& bands) : g_(gradient), bands_(bands) {}

  Step project_stage() {
    ProjectLayers layers(bands_);
    int64_t terms = mask_groups(g_) / 2 * bands_.band().pairs();
    Address mask_terms = reserve_mask_terms(g_, bands_);
    Sums sums[2];
    for (int i : {0, 1}) {
      const Gating& gating = layers.gatings[i];
      sums[i] = gate_backward(gating, bands_.planes(kPlanes + i), gating.value,
                              layers.products.part(2 + i, g_.h), after(mask_terms, i * terms));
    }
    add_up_mask_terms(g_, bands_, mask_terms);
    PartialGrads all = weight_grad(layers.products, layers.x.rows, {});
    ChannelView dz = bands_.matrix(g_.c);
    bands_.project_back(layers.products, layers.stacked, dz);
    PartialGrads norm = norm_backward(g_, bands_, layers.x, dz);

    std::vector<PartialGrads> each(4, all);
    for (int i = 0; i < 4; ++i) {
      int64_t size = round_up(g_.h, kThreadChannels) * all.pitch;
      each[i].matrices.first = after(all.matrices.first, i * size);
      each[i].biases = i < 2 ? sums[i].biases : sums[i - 2].gate_biases;
    }
    return g_.needs_param_grads ? finish_sums(g_, norm, each) : Step{};
  }

  Step output_stage() {
    OutputLayers layers(bands_, kPlanes);
    const Gating& gating = layers.gating;
    ChannelView dy = bands_.dropped({g_.upstream}, g_.dropout), hidden = bands_.matrix(g_.h);
    ChannelView output = g_.hidden_gate ? bands_.matrix(g_.c) : gating.value;  // p_out's gradient
    Sums sums;
    PartialGrads p_out;
    if (g_.hidden_gate) {
      PartialSums biases = gate_backward({int(g_.c)}, dy, output, {}).biases;
      if (g_.needs_param_grads) bands_.apply(gating, {}, hidden);
      p_out = weight_grad(output, hidden, biases);
      bands_.project_back(output, layers.p_out, hidden);
      sums = gate_backward(gating, hidden, hidden, layers.spare);
    } else {
      sums = gate_backward(gating, dy, output, layers.spare);
      p_out = weight_grad(output, layers.t.rows, sums.biases);
      bands_.project_back(output, layers.p_out, hidden);
    }
    PartialGrads norm = norm_backward(g_, bands_, layers.t, hidden);
    PartialGrads g_out = weight_grad(layers.spare, layers.x.rows, sums.gate_biases);
    g_out_backward(g_, bands_, layers.spare, layers.g_out, output);
    return g_.needs_param_grads ? finish_sums(g_, norm, {p_out, g_out}) : Step{};
  }

 private:
  struct Sums {
    PartialSums biases, gate_biases;
  };

  Address after(Address first, int64_t reals) const {
    return first.after(reals * dtype_bytes(bands_.real()));
  }

  Sums gate_backward(const Gating& gating, const ChannelView& upstream,
                     const ChannelView& value_grad, const ChannelView& gate_grad,
                     Address mask_terms = {}) {
    using Params = GateGradParams;
    int splits = bands_.splits(gating.width), count = bands_.count() * splits;
    int64_t width = round_up(gating.width, kThreadChannels), stride = Params::kSumCount * width;
    Address sums = g_.needs_param_grads ? bands_.reserve_reals(count * stride) : Address{};
    bands_.launch(gate_grad_entry(bands_.dtype()), splits * ceil_div(width, kGroupChannels),
                  Params{{}, splits, gating, upstream, value_grad, gate_grad, sums, mask_terms});
    auto parts = [&](Params::Sum sum) {
      return PartialSums{after(sums, sum * width), count, stride};
    };
    return {parts(Params::kBias), parts(Params::kGateBias)};
  }

  PartialGrads weight_grad(const ChannelView& grad, const ChannelView& rows, PartialSums biases) {
    return {g_.needs_param_grads ? bands_.sum_products(grad, rows) : PartialSums{}, biases,
            rows.padded()};
  }

  const Gradient& g_;
  StageBands& bands_;
};

class Composed : public Composite {
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    check_sizes(analyse(problem));
    return {Arguments{}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    Gradient g = analyse(problem);
    return estimate_gradient(g, device, (g.c + g.h) / 2.0, /*tensors=*/29, /*launches=*/6);
  }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    Gradient g = analyse(problem);
    int64_t gates = gate_channels(g, g.scope == Scope::project ? 2 * g.h : g.gate_width());
    StageBands bands(g, device, arguments, delegate, band_channels(g) + gates);
    Backward backward(g, bands);
    return {bands.finish(g.scope == Scope::project ? backward.project_stage()
                                                   : backward.output_stage())};
  }
};

}  // namespace

int64_t band_channels(const Gradient& g) {
  return 2 * g.c + (g.scope == Scope::project ? 4 * g.h : 2 * g.h + g.gate_width());
}

PartialGrads norm_backward(const Gradient& g, StageBands& bands, const NormResult& normed,
                           const ChannelView& upstream) {
  NormGradient params{normed, upstream};
  if (g.scope == Scope::project) {
    params.prior_grad = {g.upstream}, params.residual = {g.residual_grad}, params.out = {g.out};
  } else {
    params.out = bands.planes(kAuxOutput);
  }
  return {bands.normalise_back(params, g.needs_param_grads), {}, normed.rows.padded()};
}

void g_out_backward(const Gradient& g, StageBands& bands, const ChannelView& grad,
                    const StackedLayers& g_out, const ChannelView& scratch) {
  bands.project_back(grad, g_out, scratch);
  bands.apply({int(g.c), scratch}, {}, {g.out});
}

Address reserve_mask_terms(const Gradient& g, StageBands& bands) {
  if (g.mask_grad.slot == Address::kAbsent) return {};
  return bands.reserve_reals(mask_groups(g) * bands.band().pairs());
}

void add_up_mask_terms(const Gradient& g, StageBands& bands, Address terms) {
  if (terms.slot == Address::kAbsent) return;
  bands.launch(mask_grad_entry(bands.dtype()), bands.band().warp_tiles(),
               MaskGradParams{{}, terms, mask_groups(g), g.mask_grad});
}

const Kernel& composed_kernel() {
  static const Composed kernel;
  return kernel;
}

}  // namespace cudakern::trimul_grad
