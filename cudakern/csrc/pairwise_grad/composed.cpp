// Plans pairwise_grad_composed. It computes the norm and the first layers again, and keeps those
// layers side by side, so that one GEMM gives all their weights' gradients and another the norm's.
//
// Its run-time argument:
//   bands   the number of bands of pairs; 0 is the fewest that keep the workspace small
#include <cmath>

#include "core/composite.hpp"
#include "pairwise/sums.hpp"
#include "pairwise_grad/gradient.hpp"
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
    Totals totals({kSums}, bands_.real(), {of_norm, {}, pitch}, g_.x.width);
    for (int i = 0; i < count; ++i) {
      totals.add({{products, biases_[i], pitch}}, g_.first[i].rows, g_.x.width);
      products.first = after(products.first, round_up(h_, kThreadChannels) * pitch);
    }
    if (g_.last.rows) totals.add({of_last_}, g_.last.rows, h_);
    return bands_.finish(totals.step());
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
    enum First { kQ, kK, kV, kGate, kBias };
    int heads = g_.heads;
    ChannelView all = first_layers(rows), grads = layers_matrix(), gate = all.part(kGate, h_);
    auto of_bias = [&](const ChannelView& matrix) {
      ChannelView found = matrix.part(kBias, h_);
      return found.width = heads, found;
    };
    ChannelView bias{}, bias_grad{};
    if (!g_.bias) {
      bias = planes(heads), bias_grad = planes(heads);
      bands_.apply({heads, of_bias(all)}, {}, bias);
    }
    Operands inputs{by_head(all.part(kQ, h_)),
                    by_head(all.part(kK, h_)),
                    by_head(all.part(kV, h_)),
                    as_bias(g_.bias, bias),
                    mask(),
                    {}};
    auto add_part = [&](const char* op, const Operands& rest) {
      Operands operands = inputs;
      operands.insert(operands.end(), rest.begin(), rest.end());
      bands_.add_part(op, operands,
                      {{"scale", 1 / std::sqrt(double(h_ / heads))}, {"tf32", g_.is_tf32}});
    };

    ChannelView o{g_.values};
    if (o.slot == Address::kAbsent) {
      o = grads.part(kGate, h_);
      clear_padding(o), add_part("attention", {by_head(o).written()});
    }
    // o's gradient takes the place of the gates.
    HiddenParams gating{h_, {}, gate, {}, gate, o, grads.part(kGate, h_), {}, g_.activation};
    biases_[kGate] = last_layer({}, gating).of_gate;
    clear_padding(grads.part(0, 3 * round_up(h_, kThreadChannels)));
    auto result = [&](First layer) { return by_head(grads.part(layer, h_)).written(); };
    add_part("attention_grad", {by_head(gate), result(kK), result(kV),
                                as_bias(g_.bias_grad, bias_grad).written(), result(kQ)});
    if (!g_.bias) bands_.apply({heads}, bias_grad, of_bias(grads));
    return grads;
  }

  /// Goes from dy back through the last layer, and through the `step` that made its input.
  ColumnSums last_layer(const PairTensor& mask, HiddenParams step) {
    ChannelView dy = bands_.matrix(g_.dy.width), hidden = bands_.matrix(h_);
    PartialSums biases = hidden_step({g_.dy.width, {g_.dy}, dy, mask}).of_value;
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

  /// Its rows start at cache lines.
  ChannelView layers_matrix() {
    ChannelView found = bands_.matrix(round_up(stacked_.height(), 64));
    return found.width = stacked_.height(), found;
  }

  ChannelView first_layers(const ChannelView& rows) {
    bool is_biased = std::any_of(g_.first.begin(), g_.first.end(), std::mem_fn(&Layer::is_biased));
    return bands_.project(rows, stacked_, layers_matrix(), is_biased);
  }

  /// A pair tensor of (item, channel, row, column).
  ChannelView planes(int width) {
    int64_t n = g_.modes.row.extent;
    int bytes = dtype_bytes(bands_.real());
    Address first = bands_.reserve_reals(g_.modes.item.extent * width * n * n);
    return {{{first, bands_.real(), bytes},
             width * n * n * bytes,
             n * bytes,
             bytes,
             n * n * bytes,
             width}};
  }

  // The attention family's views.

  Operand by_head(const ChannelView& matrix) const {
    Window window = g_.modes.window();
    int64_t heads = g_.heads, width = h_ / heads, pitch = matrix.column / matrix.element_bytes;
    return {matrix,
            {matrix.dtype,
             {window.items, window.rows, heads, window.columns, width},
             {window.plane() * pitch, window.pitch * pitch, width, pitch, 1},
             16,
             false}};
  }

  Operand as_bias(const std::optional<Operand>& given, const ChannelView& planes) const {
    int64_t n = g_.modes.column.extent, heads = g_.heads;
    Operand own{planes,
                {planes.dtype,
                 {g_.modes.item.extent, heads, n, n},
                 {heads * n * n, n * n, n, 1},
                 16,
                 false}};
    Operand found = given.value_or(own).with_mode_at(1);
    return g_.transposes_bias ? found.transposed(3, 4) : found;
  }

  std::optional<Operand> mask() const {
    const PairTensor& own = g_.mask;
    if (own.slot == Address::kAbsent) return std::nullopt;
    int bytes = own.element_bytes;
    return Operand{own,
                   {own.dtype,
                    {g_.modes.item.extent, g_.modes.row.extent, 1, 1, g_.modes.column.extent},
                    {own.item / bytes, own.row / bytes, 0, 0, own.column / bytes},
                    bytes,
                    false}};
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

  /// It is the only variant.
  double estimate(const Problem&, const Device&, const Arguments&) const override { return 0; }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    Gradient g = analyse(problem);
    int count = bands_asked(arguments);
    if (g.op == Op::self_attention && count > 1) throw Refusal("takes attention in one band");
    int64_t h = g.first[0].rows, channels = g.x.width + g.dy.width + (g.first.size() + 1) * h;
    Bands bands(g.modes.window(), g, g.dtype(), device, delegate, channels, 2 * g.x.width,
                g.op == Op::self_attention ? 1 : count);
    return {Backward(g, bands).launches()};
  }
};

}  // namespace

const Kernel& composed_kernel() {
  static const ComposedGradient kernel;
  return kernel;
}

}  // namespace cudakern::pairwise_grad
