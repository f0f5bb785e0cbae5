// The tensor-core variants' candidates, cost estimate and launches: see resident.hpp.
#include "projection/resident.hpp"

#include "core/arguments.hpp"
#include "pairwise/cost.hpp"

namespace cudakern::projection {
namespace {

int steps_of(const Linear& layer) { return ceil_div(layer.rows, kStepColumns); }

/// A variant's panel for one problem.
struct Sizes {
  Depth depth;
  int steps = 0, min_parts;

  /// Throws Refusal if the variant does not take the problem.
  Sizes(const ResidentProjection::Shape& shape, const Projection& p) {
    constexpr int kMaxSteps = 1024;
    shape.check(p.precision);
    if (p.x.width > shape.c) throw Refusal("takes C up to " + std::to_string(shape.c));
    p.modes.window().check();
    shape.check(p.x, !shape.is_streamed);
    for (const PairTensor& output : p.outputs) shape.check(output, false);
    for (const PairTensor& output : p.outputs) {
      if (output.dtype == DType::f64) throw Refusal("does not write float64");
    }
    for (const Linear& layer : p.layers) steps += steps_of(layer);
    if (steps > kMaxSteps) throw Refusal("takes up to 65,536 channels of output");
    depth = {shape, shape.is_streamed ? p.x.width : shape.c, shape.is_streamed};
    min_parts = ceil_div(steps, depth.steps_in(shape.stage.panel_bytes));
  }

  int parts(const Arguments& given) const {
    ArgumentReader arguments(given);
    int parts = take_parts(arguments, "parts", min_parts, steps);
    arguments.finish();
    return parts;
  }
};

}  // namespace

std::vector<Arguments> ResidentProjection::candidates(const Problem& problem,
                                                      const Device& device) const {
  Projection p = analyse(problem);
  Sizes sizes(shape_, p);
  std::vector<Arguments> found;
  int64_t tiles = p.modes.window().tiles();
  for (int parts : shape_.stage.parts_to_try(tiles, device, sizes.min_parts, sizes.steps)) {
    found.push_back({{"parts", parts}});
  }
  return found;
}

double ResidentProjection::estimate(const Problem& problem, const Device& device,
                                    const Arguments& arguments) const {
  Projection p = analyse(problem);
  Sizes sizes(shape_, p);
  double x_bytes = p.x.width * p.x.element_bytes, bytes = x_bytes;
  for (const PairTensor& output : p.outputs) bytes += output.width * output.element_bytes;
  int reads = sizes.parts(arguments) + (shape_.is_streamed ? sizes.steps : 0);
  double products = (2 * shape_.terms - 1) * kStepColumns * sizes.steps * sizes.depth.positions;
  double seconds = shape_.seconds(device, bytes, x_bytes * reads, products);
  return kLaunchUs * (1 + shape_.is_portable) +
         1e6 * p.modes.window().tiles() * kTilePairs * seconds;
}

Launches ResidentProjection::plan(const Problem& problem, const Device& device,
                                  const Arguments& arguments) const {
  Projection p = analyse(problem);
  Sizes sizes(shape_, p);
  WorkspaceLayout workspace;
  Params fixed{Partition::of(p.modes.window(), sizes.parts(arguments), device),
               shape_.accessed(p.x), float(p.eps),
               sizes.depth.reserve(workspace, sizes.steps, {p.layers.begin(), p.layers.end()})};
  std::fill_n(fixed.first_steps, kMaxLayers, sizes.steps);

  Pack pack{shape_.dtype, shape_.terms};
  pack.norms[0] = {p.norm, p.x.width, p.x.run, sizes.depth.positions, fixed.panel.table};
  for (int i = 0, first = 0; i < int(p.layers.size()); first += steps_of(p.layers[i++])) {
    const Linear& layer = p.layers[i];
    fixed.first_steps[i] = first, fixed.outputs[i] = shape_.accessed(p.outputs[i]);
    int run = fixed.outputs[i].vectors ? p.outputs[i].run : kNaturalRun;
    pack.packings[i] = {
        layer, 0, layer.rows, run, fixed.panel.part(first, steps_of(layer)), 0, kStepColumns};
  }

  Step project = p.modes.repeated([fixed, stage = shape_.stage](const Call& call) {
    Params params = fixed;
    bind_all(call, params.x, params.panel);
    for (PairTensor& output : params.outputs) output.bind(call);
    stage.launch(params, call, true);
  });
  return {workspace.bytes(), [=](const Call& call) { pack.enqueue(call), project(call); }};
}

}  // namespace cudakern::projection
