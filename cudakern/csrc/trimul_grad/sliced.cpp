// The sliced variant's checks, cost estimate and launches: see sliced.hpp.
#include "trimul_grad/sliced.hpp"

#include "core/tensor_map.hpp"
#include "pairwise/stage.hpp"
#include "trimul/composed.hpp"

namespace cudakern::trimul_grad {
namespace {

constexpr int kBytes = 2;  // of bf16

void check(const Gradient& g) {
  check_wgmma(g, kSliceDepth);
  if (g.scope != Scope::output) return;
  OperandFormat{false, DType::bf16, 1}.check_dropout(g.dropout, g.upstream);
  if (g.upstream.dtype == DType::f16) throw Refusal("takes bfloat16 or float32, not float16");
  if (!g.upstream.vectors) throw Refusal("needs contiguous channels, in aligned runs of 16 bytes");
}

/// The value projections of all branches, or their gate projections.
struct ProjectionInputs {
  ChannelView rows;
  StackedLayers stacked;
  int first_layer;
  ChannelView grads;  // the first branch's
};

/// Adds the launch to every band. Returns its partial gradients, for each projection and branch.
std::vector<PartialGrads> add_slice_launch(const Gradient& g, StageBands& bands, const Entry& entry,
                                           int sm_count, const ProjectionInputs (&inputs)[2],
                                           Address mask_terms = {}) {
  bool is_output = g.scope == Scope::output;
  int branches = is_output ? 1 : 2;
  SliceParams fixed{};
  fixed.width = inputs[kValue].stacked.rows;
  fixed.branch_slices = ceil_div(fixed.width, kSliceChannels);
  fixed.slices = branches * fixed.branch_slices;
  fixed.splits = std::clamp(sm_count / fixed.slices, 1, bands.band().tiles);
  (is_output ? fixed.dy : fixed.mask) = is_output ? g.upstream : g.mask;
  fixed.dropout = g.dropout, fixed.mask_terms = mask_terms;
  int64_t branch_rows = fixed.branch_slices * kSliceChannels, rows = 2 * branches * branch_rows;
  int warps = fixed.splits * kTilePairs / kWarpPairs;
  if (g.needs_param_grads) {
    fixed.products = bands.reserve_reals(fixed.splits * rows * kSliceDepth);
    fixed.bias_sums = bands.reserve_reals(warps * rows);
  }

  bands.add([=, &entry, all = full_window(g), value = inputs[kValue], gate = inputs[kGate]](
                const Call& call, const Band& band) {
    SliceParams p = fixed;
    p.band = band;
    for (Projection projection : {kValue, kGate}) {
      const auto& [from, stacked, first, grads] = projection == kValue ? value : gate;
      int64_t height = grads.padded(), depth = from.padded(), pairs = band.pairs();
      p.rows_maps[projection] =
          TensorMapShape{kBytes, {depth, pairs, 1, 1}, {depth}, {kSlabChannels, kTilePairs}}.encode(
              from.at(call));
      p.weights_maps[projection] = TensorMapShape{
          kBytes,
          {depth, height, branches, 1},
          {depth, height * depth},
          {kSlabChannels,
           kGroupChannels}}.encode(stacked.weights.at(call) + first * height * depth * kBytes);
      p.grads_maps[projection] = TensorMapShape{
          kBytes,
          {height, pairs, branches, 1},
          {grads.column / kBytes, height},
          {kSliceChannels,
           kTilePairs}}.encode(grads.at(call));
      p.biases[projection] = stacked.bias(first);
    }
    TensorMapShape planes{kBytes,
                          {all.plane(), p.width, all.items, 1},
                          {all.plane(), all.plane() * p.width},
                          {kTilePairs, kSliceChannels}};
    for (int branch = 0; !is_output && branch < branches; ++branch) {
      p.planes_maps[branch] = planes.encode(call.tensors[kPlanes + branch]);
    }
    bind_all(call, p.biases[kValue], p.biases[kGate], p.mask, p.dy, p.dropout, p.mask_terms,
             p.products, p.bias_sums);
    entry.launch({unsigned(p.splits * p.slices), Sliced::kThreads, 1, true}, &p, call);
  });

  std::vector<PartialGrads> partials;
  for (int64_t row = 0; row < rows; row += branch_rows) {
    partials.push_back({{fixed.products.after(row * kSliceDepth * sizeof(float)), fixed.splits,
                         rows * kSliceDepth},
                        {fixed.bias_sums.after(row * sizeof(float)), warps, rows},
                        kSliceDepth});
  }
  return partials;
}

Step project(const Gradient& g, StageBands& bands, const Entry& entry, int sm_count) {
  StackedLayers stacked =
      bands.stack({g.a.value, g.b.value, g.a.gate, g.b.gate}, g.norm_in, g.h, g.c);
  NormResult x = bands.normalise({g.x}, stacked);
  ChannelView grads = bands.matrix(stacked.height());
  Address mask_terms = reserve_mask_terms(g, bands);
  auto partials = add_slice_launch(
      g, bands, entry, sm_count,
      {{x.rows, stacked, 0, grads.part(0, g.h)}, {x.rows, stacked, 2, grads.part(2, g.h)}},
      mask_terms);
  add_up_mask_terms(g, bands, mask_terms);
  ChannelView dz = bands.matrix(g.c);
  bands.project_back(grads, stacked, dz);
  PartialGrads norm = norm_backward(g, bands, x, dz);
  return g.needs_param_grads ? finish_sums(g, norm, partials) : Step{};
}

Step output(const Gradient& g, StageBands& bands, const Entry& entry, int sm_count) {
  StackedLayers p_out = bands.stack({g.p_out}, g.norm_out, g.c, g.h);
  StackedLayers g_out = bands.stack({g.g_out}, g.norm_in, g.c, g.c);
  NormResult x = bands.normalise({g.x}, g_out), t = bands.normalise(bands.planes(kPlanes), p_out);
  ChannelView of_value = bands.matrix(g.c), of_gate = bands.matrix(g.c);
  auto partials = add_slice_launch(g, bands, entry, sm_count,
                                   {{t.rows, p_out, 0, of_value}, {x.rows, g_out, 0, of_gate}});
  ChannelView hidden = bands.matrix(g.h);
  bands.project_back(of_value, p_out, hidden);
  PartialGrads norm = norm_backward(g, bands, t, hidden);
  g_out_backward(g, bands, of_gate, g_out, of_value);
  return g.needs_param_grads ? finish_sums(g, norm, partials) : Step{};
}

}  // namespace

std::vector<Arguments> Sliced::candidates(const Problem& problem, const Device&) const {
  check(analyse(problem));
  return {Arguments{}};
}

double Sliced::estimate(const Problem& problem, const Device& device, const Arguments&) const {
  Gradient g = analyse(problem);
  return estimate_gradient(g, device, (g.c + g.h) / 2.0, /*tensors=*/18, /*launches=*/5);
}

Composition Sliced::compose(const Problem& problem, const Device& device,
                            const Arguments& arguments, const Delegate& delegate) const {
  Gradient g = analyse(problem);
  check(g);
  StageBands bands(g, device, arguments, delegate, band_channels(g));
  const Entry& output_entry = g.upstream.dtype == DType::f32 ? output_f32_ : output_;
  return {bands.finish(g.scope == Scope::project
                           ? project(g, bands, project_, device.sm_count)
                           : output(g, bands, output_entry, device.sm_count))};
}

}  // namespace cudakern::trimul_grad
