// What the planning of attention's tensor-core variants shares with that of their gradients.
#pragma once

#include <cuda.h>

#include <array>

#include "attention/tiles.hpp"
#include "core/driver.hpp"

namespace cudakern::attention {

struct Item {
  int batch, head, row, query_tile;  // the first row and the first tile
};

/// The order of the items. A stripe is an item's part of the bias. The stripes are taken in bands
/// that stay in L2 while every row passes.
struct ItemOrder {
  int items;
  cutlass::FastDivmod band_items, band_stripes, last_band_stripes, head_stripes, heads;
  int last_band;

  CUTLASS_HOST_DEVICE Item item(int index, int rows, int query_tiles) const {
    Item found;
    int band, stripe;
    band_items(band, index, index);
    band == last_band ? last_band_stripes(found.row, stripe, index)
                      : band_stripes(found.row, stripe, index);
    head_stripes(stripe, found.query_tile, band * band_stripes.divisor + stripe);
    heads(found.batch, found.head, stripe);
    found.row *= rows, found.query_tile *= query_tiles;
    return found;
  }
};

/// A variant's arithmetic, and its item: a few rows by a few query tiles of one head. Those rows
/// share the bias, and those queries share k and v.
struct AttentionFormat {
  bool is_portable;
  DType dtype;
  int terms;  // 2 for exact fp32
  int width, rows, query_tiles;

  /// Of the packed bias. The factor that turns e^x into 2^x would round it once more, which exact
  /// fp32 would show.
  double unit() const { return terms == 2 ? 1 : M_LOG2E; }

  /// Throws Refusal unless it takes this attention's precision and sizes.
  void check(const Attention& attention) const;
  /// With places for the bias and the mask.
  Tiles reserve_tiles(const Attention& attention, WorkspaceLayout& workspace) const;
  ItemOrder order_of(const Attention& attention, const Device& device) const;
  unsigned blocks(const ItemOrder& order, const Device& device) const;
  /// The time of a forward pass over the logits.
  double pass_us(const Attention& attention, const Device& device) const;

 private:
  Tiles tiles_of(const Attention& attention) const;
};

/// Throws Refusal unless a kernel can write two neighbouring channels at once.
void check_pairs(const HeadTensor& result);

/// Whether it has `dtype`, and TMA and cp.async can read it as it is.
bool is_readable(const Attention& attention, const HeadTensor& of, int positions, DType dtype);

/// If `operand` is not readable in out's dtype, adds a step that copies it, and points it at the
/// copy.
void make_readable(const Attention& attention, HeadTensor& operand, int positions,
                   WorkspaceLayout& workspace, std::vector<Step>& steps);

/// Of a bound tensor, as (channel, position, head, row, batch).
CUtensorMap lines_map(const Attention& attention, const HeadTensor& of, int positions,
                      const std::array<uint32_t, 5>& box);

}  // namespace cudakern::attention
