// Pair-weighted averaging, by bands of sequences s:
//
//   projection   z -> the logits, of which a kernel takes the softmax: w (head, i, j)
//   projection   a band of m -> v (j, s, head, d)
//   matmul       for each head, w and v -> o (head, i, s, d)
//   transition   that band of m, and o (i, s, head, d) -> out; it computes the gate itself
//
// A kernel puts the heads of v first, so that all of a band's sequences are one matrix, and puts
// those of o back.
//
// Its tensors are m; z; the mask; a weight and a bias for the norm of m and for that of z; the
// logits' weight; a weight and a bias for each of the values, the gate and the output; and out.
// Its own option is "inf", as in kernels.hpp.
#include "msa/item.hpp"
#include "msa/kernels.hpp"

namespace cudakern::msa {
namespace {

enum Slot {
  kM,
  kZ,
  kMask,
  kNorm,
  kPairNorm = kNorm + 2,
  kLogits = kPairNorm + 2,
  kValue,
  kGate = kValue + 2,
  kOutput = kGate + 2,
  kOut = kOutput + 2
};

Item item_of(const Problem& problem) {
  Item item(problem, kOut + 1);
  Reader reader = item.reader();
  const Tensor& logits = reader.tensor(kLogits);
  int h = reader.linear(kValue, item.c).rows;
  require(logits.rank() == 2 && is_float(logits.dtype) && logits.shape[0] >= 1 &&
              logits.shape[1] >= 1 && h % logits.shape[0] == 0,
          "the weights of the bias and the values must be [heads, Cz] and [heads * D, C]");
  reader.norm(kNorm, item.c), reader.norm(kPairNorm, logits.shape[1]);
  reader.layer(kGate, h, item.c);
  item.take(kZ, {item.n, item.n, logits.shape[1]});
  item.take(kMask, {item.n, item.n}, true);
  item.take(kOut, {item.depth, item.n, reader.linear(kOutput, h).rows});
  return item;
}

/// Adds the steps that give w.
Operand add_weights(const Item& item, int64_t heads, Bands& steps) {
  int64_t n = item.n, padded_n = round_up(n, kRowStep);
  SoftmaxParams softmax{reserve(steps, steps.real(), {heads, n, n}),
                        item.matrix(kMask),
                        reserve(steps, item.dtype(), {heads, n, padded_n}),
                        heads * n,
                        int(n),
                        int(padded_n),
                        option(item.problem(), "inf")};
  steps.add_part("projection",
                 {item.operand(kZ),
                  item.operand(kPairNorm),
                  item.operand(kPairNorm + 1),
                  item.operand(kLogits),
                  {},
                  view(softmax.logits, steps.real(), {n, n, heads}, {n, 1, n * n}).written()},
                 item.problem().options);
  add_launch(steps, softmax_entry(item.dtype()), 32 * softmax.rows, softmax);
  return view(softmax.weights, item.dtype(), {heads, n, n}, {n * padded_n, padded_n, 1});
}

void add_exchange(Bands& steps, Address by_cell, Address by_head, bool to_heads, int64_t cells,
                  int64_t heads, int64_t head_bytes) {
  int unit_bytes = head_bytes % 16 ? 2 : 16, head_units = head_bytes / unit_bytes;
  if (double(cells) * heads * head_units > INT32_MAX) {
    throw Refusal("needs under 2^31 vectors of values a band");
  }
  int units = cells * heads * head_units;
  add_launch(steps, exchange_entry(unit_bytes), ceil_div(units, kExchangeUnits),
             ExchangeParams{by_cell, by_head, to_heads, units, int(cells), int(heads * head_units),
                            head_units});
}

void add_steps(const Item& item, int bands, Bands& steps) {
  if (item.depth == 0) throw Refusal("needs S to be at least 1");
  DType dtype = item.dtype();
  int64_t n = item.n, heads = item.reader().tensor(kLogits).shape[0];
  int64_t h = item.reader().tensor(kValue).shape[0], d = h / heads;
  Operand w = add_weights(item, heads, steps);
  int64_t most_rows = band_rows(item.depth, double(n) * h * dtype_bytes(dtype), bands);
  // Each step reads one of these, and writes the other.
  Address one = reserve(steps, dtype, {most_rows, n, h});
  Address other = reserve(steps, dtype, {most_rows, n, h});
  Options gated = item.problem().options;
  gated["activation"] = Activation::sigmoid;

  for (int64_t first = 0; first < item.depth; first += most_rows) {
    int64_t rows = std::min(most_rows, item.depth - first);
    auto by_cell = [&](Address at) { return view(at, dtype, {rows, n, h}, {h, rows * h, 1}); };
    auto by_head = [&](Address at) {
      return view(at, dtype, {heads, n, rows * d}, {n * rows * d, rows * d, 1});
    };
    Operands normed{item.rows(kM, first, rows), item.operand(kNorm), item.operand(kNorm + 1)};
    auto add_part = [&](const char* family, const Operands& rest, const Options& options) {
      Operands operands = normed;
      operands.insert(operands.end(), rest.begin(), rest.end());
      steps.add_part(family, operands, options);
    };

    add_part("projection", {item.operand(kValue), item.operand(kValue + 1), by_cell(one).written()},
             item.problem().options);
    add_exchange(steps, one, other, true, rows * n, heads, d * dtype_bytes(dtype));
    steps.add_part("matmul", {w, by_head(other), {}, by_head(one).written()},
                   {{"tf32", item.is_tf32}});
    add_exchange(steps, other, one, false, rows * n, heads, d * dtype_bytes(dtype));
    add_part("transition",
             {{},
              {},
              item.operand(kGate),
              item.operand(kGate + 1),
              item.operand(kOutput),
              item.operand(kOutput + 1),
              {},
              by_cell(other),
              {},
              item.rows(kOut, first, rows)},
             gated);
  }
}

}  // namespace

const Op kAveraging{"pair_weighted_averaging", item_of, add_steps};

}  // namespace cudakern::msa
