// Checks, lays out and prices a tensor-core variant's work: see format.hpp.
#include "attention/format.hpp"

#include "core/five_mode_map.hpp"
#include "pairwise/cost.hpp"
#include "sm80/cost.hpp"

namespace cudakern::attention {
namespace {

constexpr double kMaxCount = 1 << 29;
constexpr double kBandShareOfL2 = 0.25;

}  // namespace

void AttentionFormat::check(const Attention& a) const {
  if (a.out.dtype != dtype) {
    throw Refusal("gives " + dtype_name(dtype) + ", not " + dtype_name(a.out.dtype));
  }
  if (a.out.dtype == DType::f32 && a.allows_tf32 != (terms == 1)) {
    throw Refusal(a.allows_tf32 ? "computes to f32, not tf32" : "computes to tf32, not f32");
  }
  if (a.width > width || a.width % 2) {
    throw Refusal("takes an even D up to " + std::to_string(width));
  }
  if (a.logits() == 0 || a.width == 0) throw Refusal("needs every dimension to be at least 1");
  Tiles tiles = tiles_of(a);
  double heads = double(a.batch) * a.heads, most = std::max(tiles.query_tiles, tiles.key_tiles);
  if (heads * most * std::max(tiles.rows, std::min(tiles.query_tiles, tiles.key_tiles)) >
          kMaxCount ||
      std::max(a.queries, a.keys) > 1 << 24) {
    throw Refusal("needs at most 2^29 tiles, and Q and K up to 2^24");
  }
  // Beyond this, a product of finite logits and log2(e) could overflow.
  if (std::abs(a.scale) > 1e30) throw Refusal("takes a scale up to 1e30");
}

Tiles AttentionFormat::tiles_of(const Attention& a) const {
  return {int(ceil_div(a.keys, kTileKeys)),
          int(round_up(ceil_div(a.queries, kTileQueries), query_tiles)),
          int(round_up(a.rows, rows))};
}

ItemOrder AttentionFormat::order_of(const Attention& a, const Device& device) const {
  Tiles tiles = tiles_of(a);
  int head_stripes = tiles.query_tiles / query_tiles, row_groups = tiles.rows / rows;
  int stripes = a.batch * a.heads * head_stripes;
  int64_t stripe_bytes = int64_t{kBiasTileBytes} * tiles.key_tiles * query_tiles;
  int64_t most = std::max<int64_t>(kBandShareOfL2 * device.l2_bytes / stripe_bytes, 1);
  // Whole heads, if they fit, read their k and v only once.
  int band = most >= head_stripes ? std::min<int64_t>(most / head_stripes * head_stripes, stripes)
                                  : ceil_div(head_stripes, ceil_div(head_stripes, most));
  int last_band = (stripes - 1) / band;
  return {stripes * row_groups, band * row_groups, band,     stripes - last_band * band,
          head_stripes,         a.heads,           last_band};
}

Tiles AttentionFormat::reserve_tiles(const Attention& a, WorkspaceLayout& workspace) const {
  Tiles tiles = tiles_of(a);
  auto reserve = [&](int64_t bytes) {
    return Address::in_workspace(workspace.reserve(bytes * a.batch));
  };
  tiles.bias = reserve(int64_t{kBiasTileBytes} * a.heads * tiles.key_tiles * tiles.query_tiles);
  if (a.is_masked()) {
    tiles.mask = reserve(int64_t{kMaskTileBytes} * tiles.key_tiles * tiles.rows);
    tiles.summaries = reserve(sizeof(RowSummary) * tiles.rows);
  }
  return tiles;
}

unsigned AttentionFormat::blocks(const ItemOrder& order, const Device& device) const {
  return is_portable ? order.items : std::min(order.items, device.sm_count);
}

/// Each SM works through its items at a rate that the exponentials and the products share.
double AttentionFormat::pass_us(const Attention& a, const Device& device) const {
  constexpr double kExponentialsPerUs = 3e4;
  double products_per_us =
      is_portable ? sm80::products_per_us(device) : 1e-6 * kWgmmaFlopsPerSm / 2;
  double products = dtype_bytes(dtype) * width * (2 * terms - 1);
  double item_logits = double(rows) * query_tiles * kTileQueries * round_up(a.keys, kStepKeys);
  double logit_us = (1 + is_portable) / kExponentialsPerUs + products / products_per_us;
  return ceil_div(order_of(a, device).items, device.sm_count) * item_logits * logit_us;
}

void check_pairs(const HeadTensor& result) {
  if (result.channel != result.element_bytes || result.alignment < 2 * result.element_bytes) {
    throw Refusal("needs a result's channels in aligned pairs");
  }
}

bool is_readable(const Attention& a, const HeadTensor& of, int positions, DType dtype) {
  auto fits = [](int extent, int64_t stride) {
    return extent == 1 || (stride > 0 && stride < kTmaStrideLimit);
  };
  return of.dtype == dtype && of.channel == of.element_bytes && of.alignment >= kTmaAlignment &&
         a.width * of.element_bytes % kTmaAlignment == 0 && fits(a.batch, of.batch) &&
         fits(a.rows, of.row) && fits(a.heads, of.head) && fits(positions, of.position);
}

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

CUtensorMap lines_map(const Attention& a, const HeadTensor& of, int positions,
                      const std::array<uint32_t, 5>& box) {
  int bytes = of.element_bytes;
  return FiveModeShape{bytes,
                       {a.width, positions, a.heads, a.rows, a.batch},
                       {of.position / bytes, of.head / bytes, of.row / bytes, of.batch / bytes},
                       box,
                       a.allows_tf32}
      .encode(of.data);
}

}  // namespace cudakern::attention
