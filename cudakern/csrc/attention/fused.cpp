// The tensor-core variants' rules, cost estimate and launches: see fused.hpp.
#include "attention/fused.hpp"

#include "core/arguments.hpp"
#include "pairwise/cost.hpp"

namespace cudakern::attention {

Attention FusedAttention::accepted(const Problem& problem) const {
  Attention a = analyse(problem);
  shape_.check(a), check_pairs(a.out);
  return a;
}

std::vector<Arguments> FusedAttention::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {{}};
}

double FusedAttention::estimate(const Problem& problem, const Device& device,
                                const Arguments&) const {
  return kLaunchUs * (1 + shape_.is_portable) + shape_.pass_us(analyse(problem), device);
}

Launches FusedAttention::plan(const Problem& problem, const Device& device,
                              const Arguments& arguments) const {
  ArgumentReader(arguments).finish();
  Attention a = accepted(problem);
  WorkspaceLayout workspace;
  std::vector<Step> steps;
  bool rounds = a.out.dtype != DType::f32 && is_readable(a, a.q, a.queries, DType::f32) &&
                is_readable(a, a.k, a.keys, DType::f32) && is_readable(a, a.v, a.keys, DType::f32);
  bool transposes_v = !shape_.is_portable && a.allows_tf32;
  if (!rounds) {
    make_readable(a, a.q, a.queries, workspace, steps);
    make_readable(a, a.k, a.keys, workspace, steps);
    if (!transposes_v) make_readable(a, a.v, a.keys, workspace, steps);
  }

  Tiles tiles = shape_.reserve_tiles(a, workspace);
  if (transposes_v) {
    int64_t count = int64_t{a.batch} * a.heads * tiles.key_tiles * tiles.rows;
    tiles.values = Address::in_workspace(workspace.reserve(count * kTransposedTileBytes));
  }
  steps.push_back(pack_tiles(a, tiles, shape_.unit()));

  Params fixed{{},
               {},
               {},
               a,
               tiles,
               shape_.order_of(a, device),
               int(ceil_div(a.keys, kStepKeys)),
               float(a.scale * shape_.unit()),
               rounds};
  unsigned blocks = shape_.blocks(fixed.order, device);
  uint32_t channels = rounds ? piece_channels(shape_.width) : shape_.width;
  std::array<uint32_t, 5> box{channels, rounds ? kPieceValues / channels : kTileKeys, 1,
                              rounds ? 1u : shape_.rows, 1};
  steps.push_back([=, shape = shape_](const Call& call) {
    Params p = fixed;
    bind_all(call, p.attention, p.tiles);
    const Attention& a = p.attention;
    if (!shape.is_portable) {
      p.q_map = lines_map(a, a.q, a.queries, box), p.k_map = lines_map(a, a.k, a.keys, box);
      if (!transposes_v) p.v_map = lines_map(a, a.v, a.keys, box);
    }
    shape.entry->launch({blocks, unsigned(shape.threads), 1, true}, &p, call);
  });
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace cudakern::attention
