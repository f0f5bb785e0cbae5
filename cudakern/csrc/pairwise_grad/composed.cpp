// Plans pairwise_grad_composed. It computes the norm and the first layers again, and keeps those
// layers side by side, so that one GEMM gives all their weights' gradients and another the norm's.
#include "core/composite.hpp"
#include "pairwise/cost.hpp"
#include "pairwise_grad/attention.hpp"
#include "pairwise_grad/hidden.hpp"

namespace cudakern::pairwise_grad {
namespace {

class Backward {
 public:
  Backward(const Gradient& gradient, Bands& bands)
      : g_(gradient), bands_(bands), h_(g_.first[0].rows), biases_(g_.first.size()) {}

  Launches launches() {
    int count = g_.first.size();
    stacked_ = bands_.stack({g_.first.begin(), g_.first.end()}, g_.norm, h_, g_.x.width,
                            g_.first.back().rows);
    NormResult normed = bands_.normalise({g_.x}, stacked_);
    ChannelView grads = g_.op == Op::pair_bias    ? pair_bias()
                        : g_.op == Op::transition ? transition(normed.rows)
                                                  : attention(normed.rows);

    PartialSums products = g_.trains ? bands_.sum_products(grads, normed.rows) : PartialSums{};
    bands_.project_back(grads, stacked_, normed.rows);
    PartialSums of_norm = bands_.normalise_back(
        {normed, normed.rows, {}, g_.residual ? ChannelView{g_.dy} : ChannelView{}, {g_.dx}},
        g_.trains);
    if (!g_.trains) return bands_.finish();

    int pitch = normed.rows.padded();
    std::vector<PartialGrads> of_first;
    for (int i = 0; i < count; ++i) {
      of_first.push_back({products, biases_[i], pitch});
      products.first = after(products.first, round_up(h_, kThreadChannels) * pitch);
    }
    return bands_.finish(finish_sums(g_, {of_norm, {}, pitch}, of_first, of_last_));
  }

 private:
  struct ColumnSums {
    PartialSums of_value, of_gate;
  };

  // Each of these three gives the gradients of the first layers' results.

  ChannelView pair_bias() {
    ChannelView grads = bands_.matrix(h_);
    biases_[0] = hidden_step({h_, {g_.dy}, grads}).of_value;
    return grads;
  }

  ChannelView transition(const ChannelView& rows) {
    ChannelView both = first_layers(rows), gate = both.part(0, h_);
    ChannelView up = g_.first.size() == 2 ? both.part(1, h_) : ChannelView{};
    ColumnSums sums = last_layer(g_.mask, {h_, {}, up, {}, gate, up, gate, {}, g_.activation});
    biases_.back() = sums.of_value, biases_[0] = sums.of_gate;
    return both;
  }

  ChannelView attention(const ChannelView& rows) {
    ChannelView all = first_layers(rows), grads = layers_matrix(), gate = all.part(kGate, h_);
    AttentionParts parts(g_, bands_, all);
    parts.take_bias();
    ChannelView o{g_.values};
    if (o.slot == Address::kAbsent) {
      o = grads.part(kGate, h_);
      clear_padding(o), parts.attend(o);
    }
    // o's gradient takes the place of the gates.
    HiddenParams gating{h_, {}, gate, {}, gate, o, grads.part(kGate, h_), {}, g_.activation};
    biases_[kGate] = last_layer({}, gating).of_gate;
    clear_padding(grads.part(0, 3 * round_up(h_, kThreadChannels)));
    parts.differentiate(gate, grads);
    return grads;
  }

  /// Goes from dy back through the last layer, and through the `step` that made its input.
  ColumnSums last_layer(const PairTensor& mask, HiddenParams step) {
    ChannelView dy = bands_.matrix(g_.dy.width), hidden = bands_.matrix(h_);
    PartialSums biases =
        hidden_step({g_.dy.width, bands_.dropped({g_.dy}, g_.dropout), dy, mask}).of_value;
    bands_.project_back(dy, bands_.stack({g_.last}, {}, g_.last.rows, h_), hidden);
    step.upstream = hidden, step.hidden = g_.trains ? hidden : ChannelView{};
    ColumnSums sums = hidden_step(step);
    if (g_.trains) of_last_ = {bands_.sum_products(dy, hidden), biases, hidden.padded()};
    return sums;
  }

  ColumnSums hidden_step(HiddenParams p, bool may_sum = true) {
    p.splits = bands_.splits(p.width);
    int count = bands_.count() * p.splits;
    int64_t width = round_up(p.width, kThreadChannels), stride = HiddenParams::kSumCount * width;
    if (g_.trains && may_sum) p.sums = bands_.reserve_reals(count * stride);
    bands_.launch(hidden_entry(bands_.dtype()), p.splits * ceil_div(width, kGroupChannels), p);
    return {{p.sums, count, stride}, {after(p.sums, width), count, stride}};
  }

  /// The attention writes only real pairs and channels, and the GEMMs read the rest too.
  void clear_padding(const ChannelView& matrix) {
    const PairModes& modes = g_.modes;
    bool is_dense =
        bands_.band().pairs() == modes.item.extent * modes.row.extent * modes.column.extent;
    if (!is_dense || h_ % kThreadChannels) hidden_step({matrix.width, {}, matrix}, false);
  }

  ChannelView layers_matrix() { return bands_.aligned_matrix(stacked_.height()); }

  ChannelView first_layers(const ChannelView& rows) {
    bool is_biased = std::any_of(g_.first.begin(), g_.first.end(), std::mem_fn(&Layer::is_biased));
    return bands_.project(rows, stacked_, layers_matrix(), is_biased);
  }

  Address after(Address first, int64_t reals) const {
    return first.after(reals * dtype_bytes(bands_.real()));
  }

  const Gradient& g_;
  Bands& bands_;
  int h_;
  StackedLayers stacked_;
  std::vector<PartialSums> biases_;  // of the first layers
  PartialGrads of_last_;
};

class ComposedGradient : public Composite {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    analyse(problem).modes.window().check();
    return {{{"bands", 0}}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    Gradient g = analyse(problem);
    double channels = 20 * g.x.width + 8 * (g.first_channels() + g.last.depth);
    double bytes = channels * dtype_bytes(g.dtype()) * g.modes.window().tiles() * kTilePairs;
    return 10 * kLaunchUs + 1e6 * bytes / device.bytes_per_second;
  }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    Gradient g = analyse(problem);
    Bands bands = bands_for(g, device, arguments, delegate);
    return {Backward(g, bands).launches()};
  }
};

}  // namespace

const Kernel& composed_kernel() {
  static const ComposedGradient kernel;
  return kernel;
}

}  // namespace cudakern::pairwise_grad
