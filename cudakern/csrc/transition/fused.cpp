// The tensor-core variants' rules, cost estimate and launches: see fused.hpp.
#include "transition/fused.hpp"

#include "pairwise/cost.hpp"

namespace cudakern::transition {

Transition FusedTransition::accepted(const Problem& problem) const {
  constexpr int kMaxHidden = 1 << 13;  // tensor cores truncate, which adds up over a longer sum
  Transition t = analyse(problem);
  shape_.check(t.precision);
  if (std::max(t.x.width, t.out.width) > shape_.c || t.down.depth > kMaxHidden) {
    throw Refusal("takes C up to " + std::to_string(shape_.c) + " and H up to 8192");
  }
  t.modes.window().check();
  shape_.check(t.x, true), shape_.check(t.out, true);
  if (t.has_values()) shape_.check(t.values, true);
  if (t.has_values() && t.values.dtype != t.dtype())
    throw Refusal("needs values of the precision's dtype");
  if (t.residual && t.x.dtype != t.out.dtype) throw Refusal("needs a residual of out's dtype");
  shape_.check_dropout(t.dropout, t.out);
  if (t.modes.window().tiles() * t.down.depth >> 32)
    throw Refusal("needs under 2^38 hidden values");
  return t;
}

std::vector<Arguments> FusedTransition::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {{}};
}

double FusedTransition::estimate(const Problem& problem, const Device& device,
                                 const Arguments&) const {
  Transition t = analyse(problem);
  double bytes = t.x.width * t.x.element_bytes + t.out.width * t.out.element_bytes +
                 (t.has_values() ? t.values.width * t.values.element_bytes : 0);
  double products = (t.first.size() + 1.0) * shape_.c * round_up(t.down.depth, kSlabChannels);
  int round_pairs = shape_.stage.warpgroups * kTilePairs;
  double seconds = shape_.seconds(device, bytes, 2 * shape_.terms * products / round_pairs,
                                  (2 * shape_.terms - 1) * products);
  int64_t tiles = round_up(t.modes.window().tiles(), device.sm_count);
  return kLaunchUs * (1 + shape_.is_portable) + 1e6 * tiles * kTilePairs * seconds;
}

Launches FusedTransition::plan(const Problem& problem, const Device& device,
                               const Arguments& arguments) const {
  ArgumentReader(arguments).finish();
  Transition t = accepted(problem);
  int h = t.down.depth, chunks = ceil_div(h, kSlabChannels), layers = t.first.size();
  bool is_exact = shape_.terms > 1;
  int pieces = (layers + 1) * (is_exact ? shape_.c / kSlabChannels : 1);
  Depth of_x(shape_, shape_.c, is_exact), of_hidden(shape_, h, true);
  WorkspaceLayout workspace;
  Params fixed{Partition::of(t.modes.window(), 1, device),
               t.x,
               t.mask,
               t.values,
               t.dropout,
               t.residual ? t.x : PairTensor{},
               t.out,
               float(t.eps),
               t.activation,
               of_x.reserve(workspace, layers * chunks, {t.first.begin(), t.first.end()}),
               of_hidden.reserve(workspace, shape_.c / kStepColumns, {t.down}),
               chunks,
               layers == 2,
               pieces,
               pieces * chunks};

  int run = t.has_values() ? t.values.run : kNaturalRun, step_rows = kStepColumns / layers;
  Pack pack{shape_.dtype, shape_.terms};
  pack.norms[0] = {t.norm, t.x.width, t.x.run, of_x.positions, fixed.first.table};
  pack.norms[1] = {{}, h, run, of_hidden.positions, fixed.down.table, false, true};
  pack.packings[0] = {t.down, 1, t.out.width, t.out.run, fixed.down, 0, kStepColumns};
  for (int i = 0; i < layers; ++i) {
    pack.packings[1 + i] = {t.first[i], 0, h, run, fixed.first, i * step_rows, step_rows};
  }

  std::vector<Step> steps;
  if (shape_.is_scaled()) steps.push_back(column_gains(t.down, pack.norms[1], workspace));
  steps.push_back([pack](const Call& call) { pack.enqueue(call); });
  steps.push_back(t.modes.repeated([fixed, stage = shape_.stage](const Call& call) {
    Params p = fixed;
    bind_all(call, p.x, p.mask, p.values, p.dropout, p.residual, p.out, p.first, p.down);
    stage.launch(p, call, true);
  }));
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace cudakern::transition
