// The tensor-core variants' rules, cost estimate and launches: see fused.hpp.
#include "attention_grad/fused.hpp"

#include "core/arguments.hpp"
#include "pairwise/cost.hpp"

namespace cudakern::attention_grad {
namespace {

constexpr int kMaxSplits = 64;

/// The same logits, with the keys as their rows. The key pass reads the mask of the original.
Attention transposed(Attention a) {
  std::swap(a.queries, a.keys), std::swap(a.bias.position, a.bias.channel);
  a.mask = a.lengths = {};
  return a;
}

}  // namespace

Gradient FusedGradient::accepted(const Problem& problem) const {
  Gradient g = analyse(problem);
  shape_.check(g), shape_.check(transposed(g));
  for (const HeadTensor& each : {g.dq, g.dk, g.dv}) {
    if (each.slot != Address::kAbsent) check_pairs(each);
  }
  return g;
}

int FusedGradient::key_patches(const Gradient& g) const {
  return ceil_div(g.keys, shape_.patch_steps * kStepKeys);
}

/// More splits fill the last wave better. Each costs a few rows' time, to load its patch and to
/// store and sum its part.
int FusedGradient::best_splits(const Gradient& g, const Device& device) const {
  constexpr int kSplitRows = 8;
  int64_t patches =
      int64_t{g.batch} * g.heads * key_patches(g) * ceil_div(g.queries, kPatchTiles * kTileQueries);
  auto cost = [&](int splits) {
    return ceil_div(patches * splits, device.sm_count) * (ceil_div(g.rows, splits) + kSplitRows);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(kMaxSplits, g.rows / kSplitRows); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

std::vector<Arguments> FusedGradient::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {{{"splits", 0}}};
}

double FusedGradient::estimate(const Problem& problem, const Device& device,
                               const Arguments&) const {
  Gradient g = analyse(problem);
  int passes = 1 + g.needs_keys() + g.needs_bias();
  return passes * (kLaunchUs + 1.5 * shape_.pass_us(g, device));
}

Step FusedGradient::launch(Pass pass, const Params& fixed, const Device& device) const {
  unsigned blocks = shape_.blocks(fixed.order, device);
  return [=, shape = shape_](const Call& call) {
    Params p = fixed;
    p.bind(call);
    for (Input each : {kQ, kK, kV, kDout}) {
      bool is_held = pass == (each == kK || each == kV ? kKeyPass : kQueryPass);
      if (shape.is_portable || is_held) continue;
      p.maps[each] = lines_map(p.gradient, p.input(each), p.positions(each),
                               {uint32_t(shape.width), kTileKeys, 1, 1, 1});
    }
    shape.passes[pass].entry->launch({blocks, shape.passes[pass].threads, 1, true}, &p, call);
  };
}

Launches FusedGradient::plan(const Problem& problem, const Device& device,
                             const Arguments& given) const {
  Gradient g = accepted(problem);
  ArgumentReader arguments(given);
  int splits = arguments.take("splits", 0, kMaxSplits);
  arguments.finish();

  WorkspaceLayout workspace;
  std::vector<Step> steps;
  for (HeadTensor* each : {&g.q, &g.out}) make_readable(g, *each, g.queries, workspace, steps);
  for (HeadTensor* each : {&g.k, &g.v}) make_readable(g, *each, g.keys, workspace, steps);
  auto reserve = [&](int64_t bytes) { return Address::in_workspace(workspace.reserve(bytes)); };

  Params p{{}, g, shape_.reserve_tiles(g, workspace)};
  int64_t tiles = int64_t{g.batch} * g.heads * p.tiles.rows * p.tiles.query_tiles;
  p.statistics = reserve(tiles * sizeof(QueryStatistics)),
  p.flags = reserve(tiles * sizeof(uint32_t));
  p.factor = g.scale * shape_.unit();
  p.order = shape_.order_of(g, device);
  steps.push_back(pack_tiles(g, p.tiles, shape_.unit()));
  steps.push_back(launch(kQueryPass, p, device));

  if (g.needs_keys()) {
    Attention across = transposed(g);
    p.transposed = shape_.reserve_tiles(across, workspace);
    p.order = shape_.order_of(across, device);
    steps.push_back(pack_tiles(across, p.transposed, shape_.unit()));
    steps.push_back(launch(kKeyPass, p, device));
  }

  if (g.needs_bias()) {
    p.split_rows = ceil_div(g.rows, splits ? splits : best_splits(g, device));
    p.splits = ceil_div(g.rows, p.split_rows), p.key_patches = key_patches(g);
    p.parts = reserve(p.splits * p.part_bytes());
    // Neighbouring blocks take the same rows, and find them in L2.
    int patches = ceil_div(p.tiles.query_tiles, kPatchTiles) * p.key_patches,
        heads = g.batch * g.heads;
    if (int64_t{patches} * heads * p.splits > INT_MAX / 2) throw Refusal("needs fewer splits");
    p.order = {
        heads * patches * p.splits, patches * p.splits, patches, patches, patches, g.heads, -1};
    steps.push_back(launch(kBiasPass, p, device));
    steps.push_back(sum_parts(p));
  }
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace cudakern::attention_grad
