#include "trimul_grad/composed.hpp"

#include "trimul/composed.hpp"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {
namespace {

void through_norm(Bands& bands, const Field& grad, const Normal& normal, const Field& earlier,
                  const Field& out) {
  bands.launch_teams(norm_grad_entry(bands.dtype(), out.width), out.width,
                     NormGradParams{{}, normal, grad, earlier, out});
}

int mask_groups(const Gradient& g) { return 2 * ceil_div(g.h, kGroupChannels); }

/// The steps that take a stage's gradient back from its gates.
class Backward {
 public:
  Backward(const Gradient& gradient, Bands& bands) : g_(gradient), bands_(bands) {}

  Step project() {
    FirstLayers layers(bands_);
    int64_t terms = mask_groups(g_) / 2 * bands_.band().pixels();
    Address mask_terms = reserve_mask_terms(g_, bands_);
    Sums sums[2];
    for (int i : {0, 1}) {
      const Gating& gating = layers.gatings[i];
      sums[i] = through_gate(gating, bands_.planes(kPlanes + i), gating.value,
                             after(mask_terms, i * terms));
    }
    add_up_mask_terms(g_, bands_, mask_terms);
    Collected all = collect(layers.products, layers.x.rows, {});
    through_layers(bands_, layers.products, layers.folded, bands_.matrix(g_.c), layers.x,
                   {g_.upstream}, {g_.out});

    std::vector<Collected> each(4, all);
    for (int i = 0; i < 4; ++i) {
      int64_t size = round_up(g_.h, kStripChannels) * all.pitch;
      each[i].products.first = after(all.products.first, i * size);
      each[i].biases = i < 2 ? sums[i].biases : sums[i - 2].gate_biases;
    }
    return g_.trains ? finish_sums(g_, each, bands_.workspace()) : Step{};
  }

  Step emit() {
    LastLayers layers(bands_, kPlanes);
    const Gating& gating = layers.gating;
    Field dy{g_.upstream}, dt = bands_.planes(kByProduct), hidden = bands_.matrix(g_.h);
    Field output = g_.hidden_gate ? bands_.matrix(g_.c) : gating.value;  // p_out's gradient
    Sums sums;
    Collected p_out;
    if (g_.hidden_gate) {
      Parts biases = through_gate({int(g_.c)}, dy, output).biases;
      if (g_.trains) apply(bands_, gating, {}, hidden);
      p_out = collect(output, hidden, biases);
      bands_.project_back(output, layers.p_out, hidden);
      sums = through_gate(gating, hidden, hidden);
      through_norm(bands_, hidden, layers.t, {}, dt);
    } else {
      sums = through_gate(gating, dy, output);
      p_out = collect(output, layers.t.rows, sums.biases);
      through_layers(bands_, output, layers.p_out, hidden, layers.t, {}, dt);
    }
    Collected g_out = collect(gating.gate, layers.x.rows, sums.gate_biases);
    through_layers(bands_, gating.gate, layers.g_out, output, layers.x, g_.residual ? dy : Field{},
                   {g_.out});
    if (!g_.trains) return {};
    return finish_sums(g_, {p_out, g_out}, bands_.workspace(), sums.gains, sums.biases);
  }

 private:
  struct Sums {
    Parts gains, biases, gate_biases;
  };

  Address after(Address first, int64_t reals) const {
    return first.after(reals * dtype_bytes(bands_.real()));
  }

  Sums through_gate(const Gating& gating, const Field& upstream, const Field& value_grad,
                    Address mask_terms = {}) {
    using Params = GateGradParams;
    int sharers = bands_.sharers(gating.width), count = bands_.count() * sharers;
    int64_t width = round_up(gating.width, kStripChannels), stride = Params::kSumCount * width;
    Address sums = g_.trains ? bands_.reserve_reals(count * stride) : Address{};
    bands_.launch(gate_grad_entry(bands_.dtype()), sharers * ceil_div(width, kGroupChannels),
                  Params{{}, sharers, gating, upstream, value_grad, sums, mask_terms});
    auto parts = [&](Params::Sum sum) { return Parts{after(sums, sum * width), count, stride}; };
    return {parts(Params::kGain), parts(Params::kBias), parts(Params::kGateBias)};
  }

  Collected collect(const Field& grad, const Field& rows, Parts biases) {
    return {g_.trains ? bands_.sum_products(grad, rows) : Parts{}, biases, rows.padded()};
  }

  const Gradient& g_;
  Bands& bands_;
};

class Composed : public Composite {
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    check_sizes(analyse(problem));
    return {Arguments{}};
  }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    Gradient g = analyse(problem);
    Bands bands = stage_bands(g, device, arguments, delegate, band_channels(g));
    Backward backward(g, bands);
    return {bands.finish(g.scope == Scope::project ? backward.project() : backward.emit())};
  }
};

}  // namespace

int64_t band_channels(const Gradient& g) {
  return 2 * g.c + (g.scope == Scope::project ? 4 * g.h : 2 * g.h + g.gate_width());
}

void through_layers(Bands& bands, const Field& grad, const Folded& layers, const Field& between,
                    const Normal& normal, const Field& earlier, const Field& out) {
  bands.project_back(grad, layers, between);
  through_norm(bands, between, normal, earlier, out);
}

Address reserve_mask_terms(const Gradient& g, Bands& bands) {
  if (g.mask_grad.slot == Address::kAbsent) return {};
  return bands.reserve_reals(mask_groups(g) * bands.band().pixels());
}

void add_up_mask_terms(const Gradient& g, Bands& bands, Address terms) {
  if (terms.slot == Address::kAbsent) return;
  bands.launch(mask_grad_entry(bands.dtype()), bands.band().pieces(),
               MaskGradParams{{}, terms, mask_groups(g), g.mask_grad});
}

const Kernel& composed_kernel() {
  static const Composed kernel;
  return kernel;
}

}  // namespace cudakern::trimul_grad
