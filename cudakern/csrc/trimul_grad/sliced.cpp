#include "trimul_grad/sliced.hpp"

#include "core/tensor_map.hpp"
#include "trimul/composed.hpp"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {
namespace {

constexpr int kBytes = 2;  // of bf16

void check(const Gradient& g) {
  check_wgmma(g, kSliceDepth);
  if (g.scope != Scope::emit) return;
  if (g.upstream.dtype == DType::f16) throw Refusal("takes bfloat16 or float32, not float16");
  if (!g.upstream.vectors) throw Refusal("needs contiguous channels, in aligned runs of 16 bytes");
}

/// The values' projections, or the gates', of each side.
struct Projections {
  Field rows;
  Folded folded;
  int first_layer;
  Field grads;  // the first side's
};

/// Adds the launch to every band. Gives what it collects, for each Half and side.
std::vector<Collected> through_sides(const Gradient& g, Bands& bands, const Entry& entry,
                                     int sm_count, const Projections (&halves)[2],
                                     Address mask_terms = {}) {
  bool emits = g.scope == Scope::emit;
  int sides = emits ? 1 : 2;
  SliceParams fixed{};
  fixed.width = halves[kValue].folded.rows;
  fixed.side_slices = ceil_div(fixed.width, kSliceChannels);
  fixed.slices = sides * fixed.side_slices;
  fixed.sharers = std::clamp(sm_count / fixed.slices, 1, bands.band().tiles);
  (emits ? fixed.dy : fixed.mask) = emits ? g.upstream : g.mask;
  fixed.mask_terms = mask_terms;
  int64_t side_rows = fixed.side_slices * kSliceChannels, rows = 2 * sides * side_rows;
  int warps = fixed.sharers * kTilePixels / kWarpPixels;
  if (g.trains) {
    fixed.products = bands.reserve_reals(fixed.sharers * rows * kSliceDepth);
    fixed.bias_sums = bands.reserve_reals(warps * rows);
  }

  bands.add([=, &entry, all = whole_window(g), value = halves[kValue], gate = halves[kGate]](
                const Call& call, const Band& band) {
    SliceParams p = fixed;
    p.band = band;
    for (Half half : {kValue, kGate}) {
      const auto& [from, folded, first, grads] = half == kValue ? value : gate;
      int64_t height = grads.padded(), depth = from.padded(), pixels = band.pixels();
      p.rows_maps[half] =
          TensorMapShape{kBytes, {depth, pixels, 1, 1}, {depth}, {kSlabChannels, kTilePixels}}
              .encode(from.at(call));
      p.weights_maps[half] = TensorMapShape{
          kBytes,
          {depth, height, sides, 1},
          {depth, height * depth},
          {kSlabChannels,
           kGroupChannels}}.encode(folded.weights.at(call) + first * height * depth * kBytes);
      p.grads_maps[half] = TensorMapShape{
          kBytes,
          {height, pixels, sides, 1},
          {grads.column / kBytes, height},
          {kSliceChannels,
           kTilePixels}}.encode(grads.at(call));
      p.biases[half] = folded.bias(first);
    }
    TensorMapShape planes{kBytes,
                          {all.plane(), p.width, all.items, 1},
                          {all.plane(), all.plane() * p.width},
                          {kTilePixels, kSliceChannels}};
    for (int side = 0; !emits && side < sides; ++side) {
      p.planes_maps[side] = planes.encode(call.tensors[kPlanes + side]);
    }
    bind_all(call, p.biases[kValue], p.biases[kGate], p.mask, p.dy, p.mask_terms, p.products,
             p.bias_sums);
    entry.launch({unsigned(p.sharers * p.slices), Sliced::kThreads, 1, true}, &p, call);
  });

  std::vector<Collected> collected;
  for (int64_t row = 0; row < rows; row += side_rows) {
    collected.push_back({{fixed.products.after(row * kSliceDepth * sizeof(float)), fixed.sharers,
                          rows * kSliceDepth},
                         {fixed.bias_sums.after(row * sizeof(float)), warps, rows},
                         kSliceDepth});
  }
  return collected;
}

std::vector<Collected> project(const Gradient& g, Bands& bands, const Entry& entry, int sm_count) {
  Folded folded = bands.fold({g.a.value, g.b.value, g.a.gate, g.b.gate}, g.norm_in, g.h, g.c);
  Normal x = bands.normalise({g.x});
  Field grads = bands.matrix(folded.height());
  Address mask_terms = reserve_mask_terms(g, bands);
  auto collected = through_sides(
      g, bands, entry, sm_count,
      {{x.rows, folded, 0, grads.part(0, g.h)}, {x.rows, folded, 2, grads.part(2, g.h)}},
      mask_terms);
  add_up_mask_terms(g, bands, mask_terms);
  through_layers(bands, grads, folded, bands.matrix(g.c), x, {g.upstream}, {g.out});
  return collected;
}

std::vector<Collected> emit(const Gradient& g, Bands& bands, const Entry& entry, int sm_count) {
  Folded p_out = bands.fold({g.p_out}, g.norm_out, g.c, g.h);
  Folded g_out = bands.fold({g.g_out}, g.norm_in, g.c, g.c);
  Normal x = bands.normalise({g.x}), t = bands.normalise(bands.planes(kPlanes));
  Field of_value = bands.matrix(g.c), of_gate = bands.matrix(g.c);
  auto collected = through_sides(g, bands, entry, sm_count,
                                 {{t.rows, p_out, 0, of_value}, {x.rows, g_out, 0, of_gate}});
  through_layers(bands, of_value, p_out, bands.matrix(g.h), t, {}, bands.planes(kByProduct));
  through_layers(bands, of_gate, g_out, of_value, x, g.residual ? Field{g.upstream} : Field{},
                 {g.out});
  return collected;
}

}  // namespace

std::vector<Arguments> Sliced::candidates(const Problem& problem, const Device&) const {
  check(analyse(problem));
  return {Arguments{}};
}

Composition Sliced::compose(const Problem& problem, const Device& device,
                            const Arguments& arguments, const Delegate& delegate) const {
  Gradient g = analyse(problem);
  check(g);
  Bands bands = stage_bands(g, device, arguments, delegate, band_channels(g));
  const Entry& emitter = g.upstream.dtype == DType::f32 ? wide_emit_ : emit_;
  auto collected = g.scope == Scope::project ? project(g, bands, project_, device.sm_count)
                                             : emit(g, bands, emitter, device.sm_count);
  return {bands.finish(g.trains ? finish_sums(g, collected, bands.workspace()) : Step{})};
}

}  // namespace cudakern::trimul_grad
