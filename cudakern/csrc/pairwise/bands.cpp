// Plans the steps of a stage that runs band by band: see bands.hpp.
#include "pairwise/bands.hpp"

#include <cmath>

#include "matmul/forms.hpp"

namespace cudakern::pairwise {
namespace {

constexpr double kMaxWorkspaceRatio = 2;   // all of a band's matrices, over one operand
constexpr double kMinBandBytes = 1 << 26;  // smaller bands would be bound by their launches

int padded(int64_t width) { return round_up(width, kThreadChannels); }

Operand matrix_at(Address at, DType dtype, int64_t rows, int64_t columns, int64_t pitch) {
  return {at, {dtype, {rows, columns}, {pitch, 1}, 16, false}};
}

Operand operand(const ChannelView& of, const Band& band, bool is_padded = true) {
  return matrix_at(of, of.dtype, band.pairs(), is_padded ? of.padded() : of.width,
                   of.column / of.element_bytes);
}

Operand operand(const StackedLayers& of) {
  return matrix_at(of.weights, of.dtype, of.height(), padded(of.depth), padded(of.depth));
}

Operand operand(const Matrix& of, const std::vector<int64_t>& shape, int alignment) {
  std::vector<int64_t> strides{of.row / of.element_bytes, of.column / of.element_bytes};
  strides.resize(shape.size());
  return {of, {of.dtype, shape, strides, alignment, false}};
}

}  // namespace

int bands_asked(const Arguments& given) {
  constexpr int kMaxBands = 1024;
  ArgumentReader arguments(given);
  int count = arguments.take("bands", 0, kMaxBands);
  arguments.finish();
  return count;
}

ChannelView ChannelView::part(int index, int each) const {
  ChannelView found = *this;
  found.offset += int64_t{index} * pairwise::padded(each) * element_bytes;
  found.width = each;
  return found;
}

Matrix StackedLayers::bias(int layer) const {
  Matrix found = biases;
  found.offset += layer * padded(rows) * biases.row;
  return found;
}

StackedLayers StackedLayers::part(int first, int count) const {
  StackedLayers found = *this;
  found.weights = weights.after(int64_t{first} * padded(rows) * padded(depth) * dtype_bytes(dtype));
  found.biases = bias(first), found.layers = count;
  if (first + count < layers) found.last_rows = rows;
  return found;
}

Bands::Bands(const Window& window, const Numerics& numerics, DType dtype, const Device& device,
             const Delegate& delegate, int64_t channels, int64_t width, int count)
    : numerics_(numerics), sm_count_(device.sm_count), delegate_(delegate), dtype_(dtype) {
  window.check();
  Grid grid = window.grid();
  double channel_bytes = double(grid.tiles) * kTilePairs * dtype_bytes(dtype_);
  double max_bytes = std::max(kMaxWorkspaceRatio * width * channel_bytes, kMinBandBytes);
  int tiles = ceil_div(grid.tiles, count ? count : std::ceil(channels * channel_bytes / max_bytes));
  if (tiles >= 1 << 24) throw Refusal("needs under 2^30 pairs a band");
  band_ = {grid, tiles, 0};
  count_ = ceil_div(grid.tiles, tiles);
}

Address Bands::reserve_reals(int64_t count) {
  return Address::in_workspace(workspace_.reserve(count * dtype_bytes(real())));
}

ChannelView Bands::matrix(int width, DType dtype) {
  int bytes = dtype_bytes(dtype);
  int64_t pitch = int64_t{padded(width)} * bytes;
  Address first = Address::in_workspace(workspace_.reserve(band_.pairs() * pitch));
  return {{{first, dtype, bytes}, 0, 0, pitch, bytes, width}, ChannelView::Kind::band};
}

ChannelView Bands::aligned_matrix(int width) {
  ChannelView found = matrix(round_up(width, 64));
  return found.width = width, found;
}

int Bands::splits(int width) const {
  int64_t slots = sm_count_ * kBandWarps * gating_blocks_per_sm(dtype_bytes(dtype_)) /
                  ceil_div(width, kGroupChannels);
  return std::clamp<int64_t>(slots, 1, band_.warp_tiles());
}

StackedLayers Bands::stack(const std::vector<Layer>& layers, const Layer& norm, int rows, int depth,
                           int last_rows) {
  StackedLayers to{
      {}, dtype_, {}, {}, int(layers.size()), rows, depth, last_rows ? last_rows : rows};
  return add_stack({norm, to, false}, layers);
}

Linear Bands::stack_transposed(const std::vector<Layer>& layers, int rows, int depth,
                               int last_rows) {
  StackedLayers to{{}, dtype_, {}, {}, int(layers.size()), rows, depth, last_rows};
  int bytes = dtype_bytes(dtype_);
  Matrix weight{{add_stack({{}, to, true}, layers).weights, dtype_, bytes},
                int64_t{to.height()} * bytes,
                bytes};
  return {{weight}, depth, to.height()};
}

StackedLayers Bands::add_stack(StackParams fixed, const std::vector<Layer>& layers) {
  int depth = fixed.to.depth;
  fixed.to.affine = reserve_reals(2 * padded(depth));
  std::copy(layers.begin(), layers.end(), fixed.layers);
  int64_t height = fixed.to.height(), bytes = dtype_bytes(real());
  fixed.to.weights =
      Address::in_workspace(workspace_.reserve(height * padded(depth) * dtype_bytes(dtype_)));
  fixed.to.biases = {{reserve_reals(height), real(), int(bytes)}, bytes, 0};
  add_before([=, &entry = stack_entry(dtype_)](const Call& call) {
    StackParams p = fixed;
    for (Layer& layer : p.layers) layer.bind(call);
    bind_all(call, p.norm, p.to.weights, p.to.biases, p.to.affine);
    entry.launch({unsigned(height / kBandWarps), 32 * kBandWarps}, &p, call);
  });
  return fixed.to;
}

NormResult Bands::normalise(const ChannelView& from, const StackedLayers& layers) {
  NormResult normed{from, matrix(from.width), layers.affine,
                    reserve_reals(NormResult::kTerms * band_.pairs())};
  launch(normalise_entry(dtype_, from.width),
         int64_t{band_.warp_tiles()} * warp_set_size(from.width),
         NormaliseParams{{}, normed, numerics_.eps}, kNormBlockWarps);
  return normed;
}

ChannelView Bands::normalise(const PairTensor& from, const Layer& norm) {
  return normalise({from}, stack({Layer{}}, norm, 1, from.width)).rows;
}

PartialSums Bands::normalise_back(const NormGradient& gradient, bool trains) {
  int width = gradient.normed.from.width, set_size = warp_set_size(width);
  // The sets fill whole blocks.
  int blocks = sm_count_ * norm_grad_blocks_per_sm(dtype_bytes(dtype_));
  int sets = std::min(blocks * (kNormBlockWarps / set_size), band_.warp_tiles());
  int64_t stride = 2 * padded(width);
  Address sums = trains ? reserve_reals(sets * stride) : Address{};
  launch(norm_grad_entry(dtype_, width), sets * set_size, NormGradParams{gradient, {}, sets, sums},
         kNormBlockWarps);
  return {sums, sets, stride};
}

ChannelView Bands::activate(const ChannelView& rows, const std::vector<Linear>& layers,
                            Activation::Kind activation) {
  auto is_readable = [&](const Matrix& of) {
    return of.slot == Address::kAbsent || of.dtype == dtype_ || of.dtype == real();
  };
  // In the order of the forms "linear" and "gated_pair".
  bool is_gated = layers.size() == 2;
  Operands operands(is_gated ? 5 : 4);
  operands[0] = operand(rows, band_, false);
  for (size_t i = 0; i < layers.size(); ++i) {
    Linear layer = layers[i];
    // gate_kernel loads the result's padding. With padded weights, the product writes it.
    if (layer.rows % kThreadChannels || !is_readable(layer.weight) || !is_readable(layer.bias)) {
      StackedLayers copy = stack({layer}, {}, layer.rows, layer.depth);
      layer.rows = copy.height();
      int bytes = dtype_bytes(dtype_);
      layer.weight = {{copy.weights, dtype_, bytes}, padded(layer.depth) * bytes, bytes};
      if (layer.is_biased()) layer.bias = copy.biases;
      layer.weight_alignment = layer.bias_alignment = 16;
    }
    operands[1 + i] =
        operand(layer.weight, {layer.rows, layer.depth}, layer.weight_alignment).transposed();
    if (layer.is_biased()) {
      operands[1 + layers.size() + i] = operand(layer.bias, {layer.rows}, layer.bias_alignment);
    }
  }
  int rounded = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i] && operands[i]->tensor.dtype != dtype_) rounded |= 1 << i;
  }
  ChannelView to = matrix(layers[0].rows);
  operands.push_back(operand(to, band_));
  auto form = is_gated ? matmul::Form::gated_pair : matmul::Form::linear;
  multiply(operands, 0, {{"form", int(form)}, {"activation", activation}, {"rounded", rounded}});
  return to;
}

void Bands::apply(const Gating& gating, const ChannelView& residual, const ChannelView& out,
                  const ChannelView& dropout) {
  int each = splits(gating.width);
  launch(gate_entry(dtype_), each * ceil_div(gating.width, kGroupChannels),
         GateParams{{}, each, gating, residual, out, dropout});
}

ChannelView Bands::dropped(const ChannelView& grad, const PairTensor& dropout) {
  if (dropout.slot == Address::kAbsent) return grad;
  ChannelView found = matrix(grad.width);
  apply({grad.width}, grad, found), apply({grad.width, found}, {}, found, {dropout});
  return found;
}

ChannelView Bands::project(const ChannelView& rows, const StackedLayers& layers,
                           const ChannelView& to, bool adds_bias) {
  Operands operands{operand(rows, band_), operand(layers).transposed(), {}, operand(to, band_)};
  Options options;
  if (adds_bias) {
    operands[2] = operand(layers.biases, {layers.height()}, 16);
    options["rounded"] = (dtype_ != real()) << 2;
  }
  multiply(operands, 0, options);
  return to;
}

ChannelView Bands::project_gates(const ChannelView& rows, const StackedLayers& layers,
                                 const ChannelView& spare) {
  return project(rows, layers, dtype_ == real() ? spare : matrix(layers.height(), real()));
}

void Bands::project_back(const ChannelView& grad, const StackedLayers& layers,
                         const ChannelView& to) {
  multiply({operand(grad, band_), operand(layers), {}, operand(to, band_)});
}

PartialSums Bands::sum_products(const ChannelView& grad, const ChannelView& rows) {
  int64_t size = int64_t{grad.padded()} * rows.padded();
  auto out =
      matrix_at(reserve_reals(count_ * size), real(), grad.padded(), rows.padded(), rows.padded());
  multiply({operand(grad, band_).transposed(), operand(rows, band_), {}, out},
           size * dtype_bytes(real()));
  return {out.first, count_, size};
}

void Bands::add(std::function<void(const Call&, const Band&)> step) {
  steps_.push_back([step = std::move(step), band = band_](const Call& call, int index, char*) {
    step(call, {band.grid, band.tiles, index});
  });
}

void Bands::multiply(Operands operands, int64_t band_bytes, Options options) {
  options["tf32"] = dtype_ == DType::f32 && numerics_.precision == Precision::f16;
  options["chained"] = 1;
  operands.back() = operands.back()->written();
  add_part("matmul", operands, options, band_bytes);
}

void Bands::add_part(const std::string& op, const Operands& operands, const Options& options,
                     int64_t band_bytes) {
  Part part(delegate_, op, operands, options);
  scratch_bytes_ = std::max(scratch_bytes_, part.workspace_bytes());
  steps_.push_back([=](const Call& call, int band, char* scratch) {
    part.enqueue(call, scratch, band * band_bytes);
  });
}

Launches Bands::finish(Step last) {
  int64_t scratch = workspace_.reserve(scratch_bytes_);
  auto enqueue = [=, first = in_order(before_), steps = steps_, count = count_](const Call& call) {
    first(call);
    for (int band = 0; band < count; ++band) {
      for (const auto& step : steps) step(call, band, call.workspace + scratch);
    }
    if (last) last(call);
  };
  return {workspace_.bytes(), enqueue};
}

}  // namespace cudakern::pairwise
