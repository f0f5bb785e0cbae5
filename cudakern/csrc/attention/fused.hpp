// Planning for the tensor-core variants, wgmma.cuh and mma.cuh. They have no run-time arguments.
//
// A block's item is a few rows by a few query tiles of one head. Those rows share the bias, and
// those queries share k and v.
#pragma once

#include <cuda.h>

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

/// On Hopper, fp32 q, k and v for a 16-bit out load in pieces of this many values: see
/// wgmma_rounding.cuh.
constexpr int kPieceValues = 1024;
constexpr int piece_channels(int width) { return width < 32 ? width : 32; }

struct Params {
  CUtensorMap q_map, k_map, v_map;  // (channel, position, head, row, batch); on Hopper
  Attention attention;
  Tiles tiles;
  ItemOrder order;
  int steps;
  float factor;  // the scale, times the unit of the packed bias
  bool rounds;   // q, k and v are fp32, and out has 16 bits
};

class FusedAttention : public Kernel {
 public:
  struct Shape {
    bool is_portable;
    DType dtype;
    int terms;  // 2 for exact fp32
    int width, rows, query_tiles;
    int threads;
    const Entry* entry;
  };

  explicit FusedAttention(const Shape& shape) : shape_(shape) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Attention accepted(const Problem& problem) const;
  Tiles tiles_of(const Attention& attention) const;
  ItemOrder order_of(const Attention& attention, const Device& device) const;

  Shape shape_;
};

}  // namespace cudakern::attention
