// The streamed variants' rules, cost estimate and launches: see streamed.hpp.
#include "trimul_grad/streamed.hpp"

#include <cfloat>

#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {
namespace {

BackwardParams params_of(const Gradient& g) {
  BackwardParams p{};
  p.x = g.x, p.out = g.out, p.eps = g.eps;
  if (g.scope == Scope::output) {
    p.dy = g.upstream, p.dropout = g.dropout;
  } else {
    p.mask = g.mask, p.prior_grad = g.upstream, p.residual = g.residual_grad;
  }
  return p;
}

PairTensor planes_at(const Gradient& g, int slot) {
  PairTensor planes = full_window(g).planes({slot}, working_dtype(g), g.h);
  return planes.run = planes_run(planes.dtype == DType::f32), planes;
}

}  // namespace

Gradient Streamed::accepted(const Problem& problem) const {
  Gradient g = analyse(problem);
  check_sizes(g);
  format_.check(g, params_of(g), 4 * round_up(g.h, kThreadChannels));
  if (g.scope == Scope::output) {
    if (g.h > format_.c) throw Refusal("takes H up to " + std::to_string(format_.c));
    if (g.h % 2) throw Refusal("needs an even H");
    if (g.hidden_gate) throw Refusal("does not take a hidden gate");
  }
  return g;
}

std::vector<Arguments> Streamed::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {Arguments{}};
}

double Streamed::estimate(const Problem& problem, const Device& device, const Arguments&) const {
  Gradient g = analyse(problem);
  int tensors = 13 + format_.is_portable;
  return estimate_gradient(g, device, (g.c + g.h + format_.c) / 3.0, tensors, /*launches=*/4);
}

Composition Streamed::compose(const Problem& problem, const Device& device,
                              const Arguments& arguments, const Delegate& delegate) const {
  Gradient g = accepted(problem);
  bool is_project = g.scope == Scope::project;
  // In 16 bits, a stored LayerInput may be a cache line wider, for the ones that follow its rows.
  int ones = g.dtype() == DType::f32 ? 0 : 64;
  int channels = is_project ? g.c + 4 * g.h + ones : 3 * g.c + g.h + 2 * ones;
  Bands bands(full_window(g), g, g.dtype(), device, delegate, channels, std::max(g.c, g.h),
              bands_asked(arguments));
  return {bands.finish(is_project ? project(g, device, bands) : output(g, device, bands))};
}

Step Streamed::project(const Gradient& g, const Device& device, Bands& bands) const {
  ProjectGradParams p{
      params_of(g), {planes_at(g, kPlanes), planes_at(g, kPlanes + 1)}, g.mask_grad};
  BackwardLaunch launch(format_, project_, device, bands, p, g.needs_param_grads);
  std::vector<Layer> layers{g.a.value, g.b.value, g.a.gate, g.b.gate};
  int h = g.h, steps = ceil_div(h, kStepChannels), run = p.planes[0].run;
  ChannelView grads = bands.aligned_matrix(4 * round_up(h, kThreadChannels));
  p.first = launch.add_panel(p.chunks = 2 * steps, g.x, g.norm_in, &p.z);
  for (int i = 0; i < 4; ++i) {
    int branch = i % 2, projection = i / 2;
    launch.add_layer(layers[i], h, run, p.first.part(branch * steps, steps),
                     projection * kStepChannels, kStepChannels);
    p.grads[branch][projection] = launch.stored(grads.part(i, h), run);
  }
  bool is_biased = std::any_of(layers.begin(), layers.end(), std::mem_fn(&Layer::is_biased));
  launch.keep(p.z, g.c, g.x.run, is_biased);
  launch.add_back_product(bands.stack_transposed(layers, h, g.c, h), grads, g.x.run);
  PartialGrads norm = launch.add_norm_sums(g.x.run);
  launch.launch(p);
  return g.needs_param_grads ? finish_sums(g, norm, add_weight_grads(bands, grads, p.z, 4, h))
                             : Step{};
}

Step Streamed::output(const Gradient& g, const Device& device, Bands& bands) const {
  // The padding of t has no variance, and must stay finite where eps is 0.
  OutputGradParams p{params_of(g), planes_at(g, kPlanes), planes_at(g, kAuxOutput),
                     std::max<float>(g.eps, 2 * FLT_MIN)};
  BackwardLaunch launch(format_, output_, device, bands, p, g.needs_param_grads);
  int c = g.c, h = g.h, run = g.upstream.run;
  p.chunks = ceil_div(c, kStepColumns);
  p.lead = launch.add_panel(p.chunks, g.x, g.norm_in, &p.z);
  launch.add_layer(g.g_out, c, run, p.lead);
  p.first = launch.add_panel(p.chunks, p.t, g.norm_out, &p.normed_t);
  launch.add_layer(g.p_out, c, run, p.first);
  launch.keep(p.z, c, g.x.run, g.g_out.is_biased());
  launch.keep(p.normed_t, h, p.t.run, g.p_out.is_biased());
  for (ChannelView& each : p.grads) each = launch.stored(bands.aligned_matrix(c), run);
  launch.add_back_product(transposed(g.p_out, c, h), p.grads[kValue], p.t.run);
  launch.add_back_product(transposed(g.g_out, c, c), p.grads[kGate], g.x.run);
  PartialGrads norm = launch.add_norm_sums(p.t.run);
  launch.launch(p);
  if (!g.needs_param_grads) return {};
  return finish_sums(g, norm,
                     {add_weight_grads(bands, p.grads[kValue], p.normed_t)[0],
                      add_weight_grads(bands, p.grads[kGate], p.z)[0]});
}

}  // namespace cudakern::trimul_grad
