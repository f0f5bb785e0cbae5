// Planning for the tensor-core variants, wgmma.cuh and mma.cuh. They have no run-time arguments.
#pragma once

#include "attention/format.hpp"

namespace cudakern::attention {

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
  struct Shape : AttentionFormat {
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

  Shape shape_;
};

}  // namespace cudakern::attention
