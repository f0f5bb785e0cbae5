// Checks a fused backward pass, and lays out its panels and matrices: see backward.hpp.
#include "pairwise/backward.hpp"

namespace cudakern::pairwise {

void BackwardFormat::check(const Numerics& numerics, const BackwardParams& p, int64_t depth) const {
  constexpr int kMaxDepth = 1 << 13;  // tensor cores truncate, which adds up over a longer sum
  check(numerics.precision);
  if (std::max(p.x.width, p.dy.width) > c) throw Refusal("takes C up to " + std::to_string(c));
  if (depth > kMaxDepth) throw Refusal("takes up to 8192 channels after the norm");
  check(p.mask, false), check_dropout(p.dropout, p.dy);
  if (p.dy.slot != Address::kAbsent) check(p.dy, true);
  for (const PairTensor& each : {p.x, p.prior_grad, p.residual, p.out}) {
    if (each.slot == Address::kAbsent) continue;
    check(each, true);
    if (each.dtype != p.x.dtype) throw Refusal("needs a gradient of x's dtype");
  }
}

Linear transposed(const Layer& layer, int rows, int depth) {
  Matrix weight = layer.weight;
  std::swap(weight.row, weight.column);
  return {{weight}, depth, rows};
}

BackwardLaunch::BackwardLaunch(const BackwardFormat& format, const StageKernel& kernel,
                               const Device& device, Bands& bands, BackwardParams& params,
                               bool trains)
    : format_(format),
      kernel_(kernel),
      bands_(bands),
      p_(params),
      trains_(trains),
      blocks_(std::min(device.sm_count, bands.band().tiles)),
      pack_{format.dtype, format.terms} {}

ChannelView BackwardLaunch::stored(ChannelView matrix, int run) {
  matrix.width = matrix.padded(), matrix.run = run;
  return matrix;
}

void BackwardLaunch::keep(LayerInput& input, int width, int run, bool is_biased) {
  if (!trains_) return;
  int whole = round_up(width, kGroupChannels), ones = 0;
  if (is_biased && bands_.dtype() != DType::f32) ones = kGroupChannels;
  ChannelView matrix = stored(bands_.aligned_matrix(whole + ones), run);
  matrix.policy = sm90::kEvictFirst;  // L2 is for the gradients, which the kernel reads again
  input = {matrix.part(0, whole), matrix.part(1, whole), is_biased};
  input.ones.width = ones;
}

Panel BackwardLaunch::add_panel(int steps, const PairTensor& rows, const Layer& norm,
                                NormedInput* normed) {
  Depth depth(format_, format_.c, false);
  Panel panel = depth.reserve(bands_.workspace(), steps, {});
  NormPacking& packing = pack_.norms[norms_++];
  packing = {norm, rows.width, rows.run, depth.positions, panel.table};
  if (normed) normed->table = packing.unscaled_table = reserve(depth.table_bytes);
  return panel;
}

void BackwardLaunch::add_layer(const Layer& layer, int rows, int run, const Panel& steps,
                               int first_column, int step_rows) {
  pack_.packings[packings_++] = {layer, norms_ - 1, rows, run, steps, first_column, step_rows};
}

void BackwardLaunch::add_back_product(const Linear& layer, const ChannelView& grads, int out_run) {
  Depth depth(format_, layer.depth, true);
  Panel panel = depth.reserve(bands_.workspace(), format_.c / kStepColumns, {});
  NormPacking& scales = pack_.norms[norms_++];
  scales = {{}, layer.depth, run(), depth.positions, panel.table, false, true};
  if (format_.is_scaled()) bands_.add_before(column_gains(layer, scales, bands_.workspace()));
  add_layer(layer, layer.rows, out_run, panel);
  p_.backs[backs_++] = {panel, stored(grads, run()), depth.positions / kSlabChannels};
}

PartialGrads BackwardLaunch::add_norm_sums(int run) {
  int warps = blocks_ * 4 * kernel_.warpgroups;
  if (trains_) p_.norm_sums = bands_.reserve_reals(warps * 2 * format_.c);
  return {{p_.norm_sums, warps, 2 * format_.c}, {}, format_.c, kNaturalRun, run};
}

void BackwardLaunch::finish_params() {
  int steps = p_.lead.steps + p_.first.steps;
  p_.chunk_pieces = p_.chunks ? steps / p_.chunks : 1;
  p_.tile_pieces = steps + p_.backs[0].chunks + p_.backs[1].chunks;
  // The ring takes the steps of both panels for `first`'s.
  for (const Packing& each : pack_.packings) p_.first.is_biased |= each.layer.is_biased();
  bands_.add_before([pack = pack_](const Call& call) { pack.enqueue(call); });
}

Address BackwardLaunch::reserve(int64_t bytes) {
  return Address::in_workspace(bands_.workspace().reserve(bytes));
}

std::vector<PartialGrads> add_weight_grads(Bands& bands, const ChannelView& grads,
                                           const LayerInput& input, int layers, int rows) {
  ChannelView whole = input.rows;
  whole.width += input.ones.width;
  PartialSums products = bands.sum_products(grads, whole);
  PartialSums biases{};
  int bias_pitch = input.ones.width ? whole.width : 1;
  if (input.ones.width) {
    biases = products, biases.first = products.first.after(input.rows.width * sizeof(float));
  } else if (input.is_biased) {
    biases = add_column_sums(bands, grads);
  }
  std::vector<PartialGrads> found;
  int64_t layer_bytes = round_up(rows, kThreadChannels) * sizeof(float);
  for (int i = 0; i < layers; ++i) {
    found.push_back({products, biases, whole.width, kNaturalRun, kNaturalRun, bias_pitch});
    products.first = products.first.after(layer_bytes * whole.width);
    biases.first = biases.first.after(layer_bytes * bias_pitch);
  }
  return found;
}

}  // namespace cudakern::pairwise
