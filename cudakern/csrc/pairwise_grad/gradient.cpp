// Checks a pairwise_grad problem's tensors, and reads them into a Gradient, and has what its
// variants share.
#include "pairwise_grad/gradient.hpp"

namespace cudakern::pairwise_grad {
namespace {

constexpr Requirement require{"pairwise_grad"};

void check_layers(const Gradient& g) {
  int count = g.first.size();
  if (g.op == Op::pair_bias) {
    return require(count == 1 && !g.last.rows && g.dy.width == g.first[0].rows,
                   "pair_bias has one layer, with dy's channels");
  }
  bool is_attention = g.op == Op::self_attention;
  require(
      (is_attention ? count == 5 - g.bias.has_value() : count <= 2) && g.last.rows == g.dy.width,
      "a layer is missing, or dy lacks the last one's channels");
  int h = g.first[0].rows;
  for (int i = 1; i < std::min(count, 4); ++i)
    require(g.first[i].rows == h, "the hidden widths differ");
  require(!is_attention || (g.heads > 0 && h % g.heads == 0 &&
                            (g.bias || g.modes.row.extent == g.modes.column.extent)),
          "attention needs whole heads, and as many rows as columns");
  require(g.values.slot == Address::kAbsent || (is_attention && g.values.width == h), "o is unfit");
}

int64_t sums_size(const Gradient& g) {
  int64_t size = 2 * g.x.width + g.last.rows * (g.last.depth + int64_t{1});
  for (const Linear& layer : g.first) size += layer.rows * (layer.depth + int64_t{1});
  return size;
}

}  // namespace

int64_t Gradient::first_channels() const {
  int64_t channels = 0;
  for (const Linear& layer : first) channels += round_up(layer.rows, kThreadChannels);
  return channels;
}

Gradient analyse(const Problem& problem) {
  const auto& tensors = problem.tensors;
  require(tensors.size() == kDx + 1 && tensors[kDy] && tensors[kDx],
          "takes x, a mask, seven layers, dy, a dropout mask, o, a bias and three results");
  Reader reader(problem, require);
  double op = option(problem, "op");
  require((op == 0 || op == 1 || op == 2) && reader.tensor(kX).rank() <= 4,
          "takes an op from 0 to 2, and an x of at most four dimensions");

  Gradient g{reader.numerics(), Op(op)};
  g.modes = reader.modes({kDy, kDropout, kValues, kDx}, g.op == Op::self_attention, kMask);
  if (option(problem, "ending")) std::swap(g.modes.row, g.modes.column);
  g.x = reader.pairs(g.modes, kX), g.mask = reader.mask(g.modes, kMask);
  g.dy = reader.pairs(g.modes, kDy), g.values = reader.pairs(g.modes, kValues);
  g.dropout = reader.pairs(g.modes, kDropout);
  g.dx = reader.pairs(g.modes, kDx), g.norm = reader.norm(kNorm, g.x.width);
  for (int slot = kFirst; slot < kLast && (slot == kFirst || tensors[slot]); slot += 2) {
    g.first.push_back(reader.linear(slot, g.x.width));
  }
  if (tensors[kLast]) g.last = reader.linear(kLast, g.first[0].rows);
  g.activation = Activation::of(problem), g.residual = option(problem, "residual");
  g.transposes_bias = option(problem, "transpose_bias"), g.trains = tensors[kSums].has_value();
  g.heads = g.first.back().rows;
  if (tensors[kBias]) {
    g.bias = {{kBias}, reader.tensor(kBias)}, g.bias_grad = {{kBiasGrad}, reader.tensor(kBiasGrad)};
    require(g.bias->tensor.rank() == 4 && g.bias_grad->tensor.rank() == 4, "the bias is unfit");
    g.heads = g.bias->tensor.shape[1];
  }

  check_layers(g);
  require(!tensors[kDropout] || (g.op != Op::pair_bias && g.dropout.width == g.dy.width),
          "the dropout mask is unfit");
  bool is_f64 = g.precision == Precision::f64;
  require(g.dx.dtype == g.x.dtype && g.dx.width == g.x.width &&
              (!g.residual || g.dy.width == g.x.width),
          "dx must be like x, and with a residual dy too");
  require(
      (g.dy.dtype == DType::f64) == is_f64 && (!tensors[kValues] || g.values.dtype == g.dtype()),
      "the dtype of dy or o is unfit");
  require(!g.trains ||
              (tensors[kSums]->dtype == (is_f64 ? DType::f64 : DType::f32) &&
               tensors[kSums]->is_dense() && tensors[kSums]->shape == std::vector{sums_size(g)}),
          "sums is unfit");
  return g;
}

Bands bands_for(const Gradient& g, const Device& device, const Arguments& arguments,
                const Delegate& delegate) {
  bool is_attention = g.op == Op::self_attention;
  int count = bands_asked(arguments);
  if (is_attention && count > 1) throw Refusal("takes attention in one band");
  int64_t channels = g.x.width + g.dy.width + g.first_channels() + g.last.depth;
  return {g.modes.window(), g,        g.dtype(),     device,
          delegate,         channels, 4 * g.x.width, is_attention ? 1 : count};
}

Step finish_sums(const Gradient& g, const PartialGrads& norm,
                 const std::vector<PartialGrads>& first, const PartialGrads& last) {
  Totals totals({kSums}, g.precision == Precision::f64 ? DType::f64 : DType::f32, norm, g.x.width);
  for (size_t i = 0; i < first.size(); ++i) totals.add({first[i]}, g.first[i].rows, g.x.width);
  if (g.last.rows) totals.add({last}, g.last.rows, g.last.depth);
  return totals.step();
}

Traits traits(const Problem& problem) {
  Gradient g = analyse(problem);
  const char* names[] = {"pair_bias", "transition", "self_attention"};
  Traits found = pair_traits(problem, g, g.modes, g.x);
  found.erase("frugal");
  found["of"] = names[int(g.op)], found["h"] = g.first[0].rows, found["trains"] = int64_t{g.trains};
  return found;
}

}  // namespace cudakern::pairwise_grad
