// Plans one stage from the matmul family's GEMMs: see composed.hpp.
#include "trimul/composed.hpp"

namespace cudakern::trimul {

int64_t gate_channels(const Update& u, int64_t gates) {
  return working_dtype(u) == DType::bf16 ? 2 * gates : 0;
}

ProjectLayers::ProjectLayers(StageBands& bands) {
  const Update& u = bands.update();
  int h = u.h;
  stacked = bands.stack({u.a.value, u.b.value, u.a.gate, u.b.gate}, u.norm_in, h, u.c);
  x = bands.normalise({u.x}, stacked);
  products = bands.matrix(stacked.height());
  int half = stacked.height() / 2;
  bands.project(x.rows, stacked.part(0, 2), products.part(0, half));
  ChannelView gates = bands.project_gates(x.rows, stacked.part(2, 2), products.part(1, half));
  for (int i : {0, 1}) {
    ChannelView value = products.part(i, h), gate = gates.part(i, h);
    gatings[i] = {h, value, stacked.bias(i), gate, stacked.bias(2 + i), u.mask};
  }
}

OutputLayers::OutputLayers(StageBands& bands, int t_slot) {
  const Update& u = bands.update();
  int width = u.gate_width();
  p_out = bands.stack({u.p_out}, u.norm_out, u.c, u.h);
  g_out = bands.stack({u.g_out}, u.norm_in, width, u.c);
  x = bands.normalise({u.x}, g_out);
  spare = bands.matrix(width);
  ChannelView gate = bands.project_gates(x.rows, g_out, spare).part(0, width);
  t = bands.normalise(bands.planes(t_slot), p_out);
  gating = {width, t.rows, {}, gate, g_out.bias(0)};
  if (u.hidden_gate) return;
  gating.value = bands.project(t.rows, p_out, bands.matrix(width));
  gating.value_bias = p_out.bias(0);
}

Launches compose_stage(const Update& u, const Device& device, const Arguments& arguments,
                       const Delegate& delegate) {
  bool is_project = u.scope == Scope::project;
  int64_t channels = is_project ? u.c + 4 * u.h : 2 * u.c + u.h + u.gate_width();
  channels += gate_channels(u, is_project ? 2 * u.h : u.gate_width());
  StageBands bands(u, device, arguments, delegate, channels);
  if (is_project) {
    ProjectLayers layers(bands);
    bands.apply(layers.gatings[0], {}, bands.planes(kStageA));
    bands.apply(layers.gatings[1], {}, bands.planes(kStagePlanes));
    return bands.finish();
  }
  OutputLayers layers(bands, kStagePlanes);
  Gating last = layers.gating;
  if (u.hidden_gate) {
    bands.apply(last, {}, layers.spare);
    ChannelView output = bands.project(layers.spare, layers.p_out, bands.matrix(u.c));
    last = {int(u.c), output, layers.p_out.bias(0)};
  }
  bands.apply(last, u.residual ? ChannelView{u.x} : ChannelView{}, {u.out}, {u.dropout});
  return bands.finish();
}

}  // namespace cudakern::trimul
