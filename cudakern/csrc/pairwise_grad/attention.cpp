// Gives the projection and attention families their views of a band: see attention.hpp.
#include "pairwise_grad/attention.hpp"

#include <cmath>

namespace cudakern::pairwise_grad {

AttentionParts::AttentionParts(const Gradient& gradient, Bands& bands, const ChannelView& inputs)
    : g_(gradient), bands_(bands), h_(g_.first[0].rows), inputs_(inputs) {
  if (!g_.bias) bias_ = reserve_planes();
}

void AttentionParts::project(const Problem& problem) {
  auto whole = [&](int slot) -> std::optional<Operand> {
    if (!problem.tensors[slot]) return std::nullopt;
    return Operand{{slot}, *problem.tensors[slot]};
  };
  Operands operands{operand(g_.x), whole(kNorm), whole(kNorm + 1)}, outputs;
  auto add = [&](FirstLayer layer, const PairTensor& output) {
    operands.insert(operands.end(), {whole(kFirst + 2 * layer), whole(kFirst + 2 * layer + 1)});
    outputs.push_back(operand(output).written());
  };
  if (!g_.bias) add(kHeads, bias_);
  for (FirstLayer layer : {kQ, kK, kV}) add(layer, as_pairs(inputs_.part(layer, h_)));
  operands.insert(operands.end(), outputs.begin(), outputs.end());
  bands_.add_part("projection", operands, problem.options);
}

void AttentionParts::take_bias() {
  if (!g_.bias) bands_.apply({g_.heads, of_heads(inputs_)}, {}, bias_);
}

PairTensor AttentionParts::attend(const ChannelView& o) {
  add_part("attention", {by_head(o).written()});
  return as_pairs(o);
}

void AttentionParts::differentiate(const ChannelView& o_grad, const ChannelView& grads) {
  ChannelView bias_grad = g_.bias ? ChannelView{} : reserve_planes();
  auto result = [&](FirstLayer layer) { return by_head(grads.part(layer, h_)).written(); };
  add_part("attention_grad", {by_head(o_grad), result(kK), result(kV),
                              as_bias(g_.bias_grad, bias_grad).written(), result(kQ)});
  if (!g_.bias) bands_.apply({g_.heads}, bias_grad, of_heads(grads));
}

void AttentionParts::add_part(const char* op, const Operands& rest) {
  Operands operands;
  for (FirstLayer layer : {kQ, kK, kV}) operands.push_back(by_head(inputs_.part(layer, h_)));
  std::optional<Operand> mask;
  if (g_.mask.slot != Address::kAbsent) mask = operand(g_.mask).transposed(2, 3).with_mode_at(2);
  operands.insert(operands.end(), {as_bias(g_.bias, bias_), mask, std::nullopt});
  operands.insert(operands.end(), rest.begin(), rest.end());
  bands_.add_part(op, operands,
                  {{"scale", 1 / std::sqrt(double(h_ / g_.heads))}, {"tf32", g_.is_tf32}});
}

ChannelView AttentionParts::of_heads(const ChannelView& matrix) const {
  ChannelView found = matrix.part(kHeads, h_);
  return found.width = g_.heads, found;
}

/// A pair tensor of (item, head, row, column).
ChannelView AttentionParts::reserve_planes() {
  int bytes = dtype_bytes(bands_.real());
  int64_t n = g_.modes.row.extent, plane = n * n * bytes;
  Address first = bands_.reserve_reals(g_.modes.item.extent * g_.heads * n * n);
  return {{{first, bands_.real(), bytes}, g_.heads * plane, n * bytes, bytes, plane, g_.heads}};
}

PairTensor AttentionParts::as_pairs(const ChannelView& matrix) const {
  Window window = g_.modes.window();
  PairTensor found = matrix;
  found.item = window.plane() * matrix.column, found.row = window.pitch * matrix.column;
  found.run = 16 / matrix.element_bytes, found.vectors = true;
  return found;
}

Operand AttentionParts::operand(const PairTensor& pairs) const {
  const PairModes& modes = g_.modes;
  int bytes = pairs.element_bytes;
  return {pairs,
          {pairs.dtype,
           {modes.item.extent, modes.row.extent, modes.column.extent, pairs.width},
           {pairs.item / bytes, pairs.row / bytes, pairs.column / bytes, pairs.channel / bytes},
           pairs.vectors || pairs.slot == Address::kWorkspace ? 16 : bytes,
           false}};
}

Operand AttentionParts::by_head(const ChannelView& matrix) const {
  Operand found = operand(as_pairs(matrix)).with_mode_at(2);
  found.tensor.shape[2] = g_.heads, found.tensor.strides[2] = found.tensor.shape[4] = h_ / g_.heads;
  return found;
}

Operand AttentionParts::as_bias(const std::optional<Operand>& given,
                                const ChannelView& planes) const {
  Operand found = given ? *given : operand(planes).transposed(2, 3).transposed(1, 2);
  return g_.transposes_bias ? found.with_mode_at(1).transposed(3, 4) : found.with_mode_at(1);
}

}  // namespace cudakern::pairwise_grad
