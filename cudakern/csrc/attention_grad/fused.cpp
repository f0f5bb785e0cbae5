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

/// Divides the rows into splits of whole `groups`, each with `patches` items for each head.
///
/// More splits fill the last wave better. Each costs a few rows' time, to store and sum its part.
void split_rows(Params& p, int patches, int group, int splits, const Device& device) {
  constexpr int kSplitRows = 8;
  const Gradient& g = p.gradient;
  int heads = g.batch * g.heads;
  auto rows_of = [&](int count) { return round_up(ceil_div(g.rows, count), group); };
  auto cost = [&](int count) {
    return ceil_div(int64_t{patches} * heads * count, device.sm_count) *
           (rows_of(count) + kSplitRows);
  };
  int best = 1;
  for (int count = 2; count <= std::min(kMaxSplits, g.rows / kSplitRows); ++count) {
    if (cost(count) < cost(best)) best = count;
  }
  p.split_rows = rows_of(splits ? splits : best), p.splits = ceil_div(g.rows, p.split_rows);
  if (int64_t{patches} * heads * p.splits > INT_MAX / 2) throw Refusal("needs fewer splits");
  // Neighbouring blocks take the same rows, and find them in L2.
  p.order = {
      heads * patches * p.splits, patches * p.splits, patches, patches, patches, g.heads, -1};
}

}  // namespace

Gradient FusedGradient::accepted(const Problem& problem) const {
  Gradient g = analyse(problem);
  shape_.check(g), shape_.check(transposed(g));
  if (!shape_.has_bias_pass() && !(g.needs_keys() && g.needs_bias())) {
    throw Refusal("needs a call that wants every gradient");
  }
  for (const HeadTensor& each : {g.dq, g.dk, g.dv}) {
    if (each.slot != Address::kAbsent) check_pairs(each);
  }
  return g;
}

std::vector<Arguments> FusedGradient::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {{{"splits", 0}}};
}

double FusedGradient::estimate(const Problem& problem, const Device& device,
                               const Arguments&) const {
  Gradient g = analyse(problem);
  // The stripes to which the blocks add should stay in L2.
  bool stripes_fit =
      double(device.sm_count) * kTileKeys * g.queries * sizeof(float) < device.l2_bytes;
  double of_bias = shape_.has_bias_pass() ? 1 : stripes_fit ? 0.5 : 1.1;
  double passes = 1 + g.needs_keys() + g.needs_bias() * of_bias;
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
    if (!shape_.has_bias_pass()) {
      split_rows(p, p.transposed.query_tiles, shape_.rows, splits, device);
      p.parts = reserve(p.splits * p.part_bytes());
    }
    steps.push_back(pack_tiles(across, p.transposed, shape_.unit()));
    steps.push_back(launch(kKeyPass, p, device));
  }

  if (!shape_.has_bias_pass()) {
    HeadTensor& dbias = p.gradient.dbias;
    std::swap(p.gradient.queries, p.gradient.keys), std::swap(dbias.position, dbias.channel);
    p.tiles = p.transposed;
    steps.push_back(sum_parts(p, 1.f / (1 << kSummedWeightExponent)));
  } else if (g.needs_bias()) {
    p.key_patches = ceil_div(g.keys, shape_.patch_steps * kStepKeys);
    split_rows(p, ceil_div(p.tiles.query_tiles, kPatchTiles) * p.key_patches, 1, splits, device);
    p.parts = reserve(p.splits * p.part_bytes());
    steps.push_back(launch(kBiasPass, p, device));
    steps.push_back(sum_parts(p, 1));
  }
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace cudakern::attention_grad
