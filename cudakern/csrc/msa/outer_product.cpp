// The outer product mean, by bands of rows i:
//
//   projection   m -> a (i, c, s) and b (d, j, s), which a kernel masks
//   matmul       the mask with itself -> the counts
//   matmul       a band of a, and b -> its outer product (i, c, d, j)
//   matmul       for each i, that transposed, and the output's weight -> the sums
//
// A last kernel divides the sums. These layouts are the ones in which no product needs a copy.
//
// Its tensors are m; the mask; a weight and a bias for each of the norm, a, b and the output; and
// out. Its own options:
//   count_eps     is added to the counts. Without it, they are at least 1
//   divide_last   they divide the bias too
#include <cmath>

#include "msa/item.hpp"
#include "msa/kernels.hpp"

namespace cudakern::msa {
namespace {

enum Slot { kM, kMask, kNorm, kA = kNorm + 2, kB = kA + 2, kOutput = kB + 2, kOut = kOutput + 2 };

struct Layers {
  Linear a, b, output;

  explicit Layers(const Item& item) {
    Reader reader = item.reader();
    reader.norm(kNorm, item.c);
    a = reader.linear(kA, item.c), b = reader.linear(kB, item.c);
    output = reader.linear(kOutput, int64_t{a.rows} * b.rows);
  }
};

Item item_of(const Problem& problem) {
  Item item(problem, kOut + 1);
  item.take(kMask, {item.depth, item.n}, true);
  item.take(kOut, {item.n, item.n, Layers(item).output.rows});
  return item;
}

/// Adds the steps that give the masked a and b, and the mask's copy.
MaskParams add_planes(const Item& item, const Layers& layers, Bands& steps) {
  DType dtype = item.dtype();
  int64_t depth = item.depth, n = item.n, padded_n = round_up(n, kRowStep);
  int64_t pitch = round_up(std::max<int64_t>(depth, 1), kRowStep);
  int a_width = layers.a.rows, b_width = layers.b.rows;
  MaskParams planes{item.matrix(kMask),
                    reserve(steps, dtype, {n, a_width, pitch}),
                    reserve(steps, dtype, {b_width, padded_n, pitch}),
                    reserve(steps, dtype, {n, pitch}),
                    int(depth),
                    int(n),
                    int(padded_n),
                    a_width,
                    b_width,
                    pitch};
  Operands operands{item.operand(kM)->transposed()};
  for (int slot = kNorm; slot < kOutput; ++slot) operands.push_back(item.operand(slot));
  operands.insert(
      operands.end(),
      {view(planes.a, dtype, {n, depth, a_width}, {a_width * pitch, 1, pitch}).written(),
       view(planes.b, dtype, {n, depth, b_width}, {pitch, 1, padded_n * pitch}).written()});
  if (depth) steps.add_part("projection", operands, item.problem().options);
  add_launch(steps, mask_entry(dtype), padded_n * depth, planes);
  return planes;
}

void add_steps(const Item& item, int bands, Bands& steps) {
  Layers layers(item);
  DType dtype = item.dtype(), real = steps.real();
  int64_t depth = item.depth, n = item.n, k = layers.output.depth, width = layers.output.rows;
  StackedLayers output = steps.stack({layers.output}, {}, width, k);
  MaskParams planes = add_planes(item, layers, steps);
  int64_t pitch = planes.pitch, padded_n = planes.padded_n, columns = planes.b_width * padded_n;
  int64_t most_rows = band_rows(n, double(k) * padded_n * dtype_bytes(dtype), bands);
  Address counts = reserve(steps, real, {n, n});
  Address outer = reserve(steps, dtype, {most_rows, k, padded_n});
  Address sums = reserve(steps, real, {most_rows, n, width});

  auto multiply = [&](const Operand& a, const Operand& b, const Operand& out, bool is_tf32) {
    steps.add_part("matmul", {a, b.transposed(), {}, out.written()}, {{"tf32", is_tf32}});
  };
  Operand present = view(planes.present, dtype, {n, depth}, {pitch, 1});
  multiply(present, present, view(counts, real, {n, n}, {n, 1}), false);

  bool has_eps = item.problem().options.count("count_eps");
  const Tensor& out = item.reader().tensor(kOut);
  for (int64_t first = 0; first < n; first += most_rows) {
    int64_t rows = std::min(most_rows, n - first), lines = rows * planes.a_width;
    Address a = planes.a.after(first * planes.a_width * pitch * dtype_bytes(dtype));
    multiply(view(a, dtype, {lines, depth}, {pitch, 1}),
             view(planes.b, dtype, {columns, depth}, {pitch, 1}),
             view(outer, dtype, {lines, columns}, {columns, 1}), item.is_tf32);
    multiply(view(outer, dtype, {rows, n, k}, {k * padded_n, 1, padded_n}),
             view(output.weights, dtype, {width, k}, {round_up(k, kThreadChannels), 1}),
             view(sums, real, {rows, n, width}, {n * width, width, 1}), item.is_tf32);
    MeanParams mean{sums,
                    counts.after(first * n * dtype_bytes(real)),
                    output.biases,
                    item.matrix(kOut),
                    out.strides[2] * dtype_bytes(out.dtype),
                    int(rows * n),
                    int(width),
                    int(n),
                    option(item.problem(), "divide_last") != 0,
                    has_eps ? -INFINITY : 1,
                    option(item.problem(), "count_eps")};
    mean.out.offset = first * mean.out.row;
    add_launch(steps, mean_entry(out.dtype), 32 * rows * n, mean);
  }
}

}  // namespace

const Op kOuterProduct{"outer_product_mean", item_of, add_steps};

}  // namespace cudakern::msa
