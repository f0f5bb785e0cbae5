// The tensor-core variants' rules, cost estimate and launches: see fused.hpp.
#include "attention/fused.hpp"

#include "core/arguments.hpp"
#include "core/five_mode_map.hpp"
#include "pairwise/cost.hpp"
#include "sm80/cost.hpp"

namespace cudakern::attention {
namespace {

constexpr double kMaxCount = 1 << 29;
constexpr double kBandShareOfL2 = 0.25;

/// Whether TMA and cp.async can read it as it is.
bool is_readable(const Attention& a, const HeadTensor& of, int positions, DType dtype) {
  auto fits = [](int extent, int64_t stride) {
    return extent == 1 || (stride > 0 && stride < kTmaStrideLimit);
  };
  return of.dtype == dtype && of.channel == of.element_bytes && of.alignment >= kTmaAlignment &&
         a.width * of.element_bytes % kTmaAlignment == 0 && fits(a.batch, of.batch) &&
         fits(a.rows, of.row) && fits(a.heads, of.head) && fits(positions, of.position);
}

/// If `operand` is not readable, adds a step that copies it, and points it at the copy.
void make_readable(const Attention& a, HeadTensor& operand, int positions,
                   WorkspaceLayout& workspace, std::vector<Step>& steps) {
  if (is_readable(a, operand, positions, a.out.dtype)) return;
  int bytes = a.out.element_bytes;
  int64_t position = round_up(a.width * bytes, kTmaAlignment), head = position * positions;
  int64_t row = head * a.heads, batch = row * a.rows;
  Address first = Address::in_workspace(workspace.reserve(batch * a.batch));
  HeadTensor copy{{first, a.out.dtype, bytes}, batch, row, head, position, bytes, kTmaAlignment};
  steps.push_back(copy_heads(a, positions, operand, copy));
  operand = copy;
}

}  // namespace

Attention FusedAttention::accepted(const Problem& problem) const {
  Attention a = analyse(problem);
  if (a.out.dtype != shape_.dtype) {
    throw Refusal("gives " + dtype_name(shape_.dtype) + ", not " + dtype_name(a.out.dtype));
  }
  if (a.out.dtype == DType::f32 && a.allows_tf32 != (shape_.terms == 1)) {
    throw Refusal(a.allows_tf32 ? "computes to f32, not tf32" : "computes to tf32, not f32");
  }
  if (a.width > shape_.width || a.width % 2) {
    throw Refusal("takes an even D up to " + std::to_string(shape_.width));
  }
  if (a.logits() == 0 || a.width == 0) throw Refusal("needs every dimension to be at least 1");
  if (a.out.channel != a.out.element_bytes || a.out.alignment < 2 * a.out.element_bytes) {
    throw Refusal("needs out's channels in aligned pairs");
  }
  Tiles tiles = tiles_of(a);
  double heads = double(a.batch) * a.heads, most = std::max(tiles.query_tiles, tiles.key_tiles);
  if (heads * most * std::max(tiles.rows, std::min(tiles.query_tiles, tiles.key_tiles)) >
          kMaxCount ||
      std::max(a.queries, a.keys) > 1 << 24) {
    throw Refusal("needs at most 2^29 tiles, and Q and K up to 2^24");
  }
  // Beyond this, a product of finite logits and log2(e) could overflow.
  if (std::abs(a.scale) > 1e30) throw Refusal("takes a scale up to 1e30");
  return a;
}

Tiles FusedAttention::tiles_of(const Attention& a) const {
  return {int(ceil_div(a.keys, kTileKeys)),
          int(round_up(ceil_div(a.queries, kTileQueries), shape_.query_tiles)),
          int(round_up(a.rows, shape_.rows))};
}

ItemOrder FusedAttention::order_of(const Attention& a, const Device& device) const {
  Tiles tiles = tiles_of(a);
  int head_stripes = tiles.query_tiles / shape_.query_tiles, row_groups = tiles.rows / shape_.rows;
  int stripes = a.batch * a.heads * head_stripes;
  int64_t stripe_bytes = int64_t{kBiasTileBytes} * tiles.key_tiles * shape_.query_tiles;
  int64_t most = std::max<int64_t>(kBandShareOfL2 * device.l2_bytes / stripe_bytes, 1);
  // Whole heads, if they fit, read their k and v only once.
  int band = most >= head_stripes ? std::min<int64_t>(most / head_stripes * head_stripes, stripes)
                                  : ceil_div(head_stripes, ceil_div(head_stripes, most));
  int last_band = (stripes - 1) / band;
  return {stripes * row_groups, band * row_groups, band,     stripes - last_band * band,
          head_stripes,         a.heads,           last_band};
}

std::vector<Arguments> FusedAttention::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {{}};
}

/// Each SM works through its items at a rate that the exponentials and the products share.
double FusedAttention::estimate(const Problem& problem, const Device& device,
                                const Arguments&) const {
  constexpr double kExponentialsPerUs = 3e4;
  Attention a = analyse(problem);
  double products_per_us =
      shape_.is_portable ? sm80::products_per_us(device) : 1e-6 * kWgmmaFlopsPerSm / 2;
  double products = dtype_bytes(shape_.dtype) * shape_.width * (2 * shape_.terms - 1);
  double item_logits =
      double(shape_.rows) * shape_.query_tiles * kTileQueries * round_up(a.keys, kStepKeys);
  double logit_us = (1 + shape_.is_portable) / kExponentialsPerUs + products / products_per_us;
  return kLaunchUs * (1 + shape_.is_portable) +
         ceil_div(order_of(a, device).items, device.sm_count) * item_logits * logit_us;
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

  Tiles tiles = tiles_of(a);
  auto reserve = [&](int64_t bytes) {
    return Address::in_workspace(workspace.reserve(bytes * a.batch));
  };
  tiles.bias = reserve(int64_t{kBiasTileBytes} * a.heads * tiles.key_tiles * tiles.query_tiles);
  if (transposes_v) {
    tiles.values = reserve(int64_t{kTransposedTileBytes} * a.heads * tiles.key_tiles * tiles.rows);
  }
  if (a.is_masked()) {
    tiles.mask = reserve(int64_t{kMaskTileBytes} * tiles.key_tiles * tiles.rows);
    tiles.summaries = reserve(sizeof(RowSummary) * tiles.rows);
  }
  // The factor that turns e^x into 2^x would round the bias once more, which exact fp32 would show.
  double unit = shape_.terms == 2 ? 1 : M_LOG2E;
  steps.push_back(pack_tiles(a, tiles, unit));

  Params fixed{{},
               {},
               {},
               a,
               tiles,
               order_of(a, device),
               int(ceil_div(a.keys, kStepKeys)),
               float(a.scale * unit),
               rounds};
  unsigned blocks =
      shape_.is_portable ? fixed.order.items : std::min(fixed.order.items, device.sm_count);
  steps.push_back([=, shape = shape_](const Call& call) {
    Params p = fixed;
    bind_all(call, p.attention, p.tiles);
    const Attention& a = p.attention;
    auto map = [&](const HeadTensor& of, int positions) {
      int bytes = of.element_bytes;
      uint32_t channels = rounds ? piece_channels(shape.width) : shape.width;
      return FiveModeShape{
          bytes,
          {a.width, positions, a.heads, a.rows, a.batch},
          {of.position / bytes, of.head / bytes, of.row / bytes, of.batch / bytes},
          {channels, rounds ? kPieceValues / channels : kTileKeys, 1, rounds ? 1u : shape.rows, 1},
          a.allows_tf32}
          .encode(of.data);
    };
    if (!shape.is_portable) {
      p.q_map = map(a.q, a.queries), p.k_map = map(a.k, a.keys);
      if (!transposes_v) p.v_map = map(a.v, a.keys);
    }
    shape.entry->launch({blocks, unsigned(shape.threads), 1, true}, &p, call);
  });
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace cudakern::attention
