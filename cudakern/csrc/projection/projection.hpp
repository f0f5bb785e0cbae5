// The projection family: up to four linear layers on one LayerNorm of x, in one pass over it.
//
// Its tensors are x, the norm's weight and bias, each layer's weight and bias, and then each
// layer's output. An output has x's shape but for its channels, any strides, and any float type.
// The options are those of pairwise/reader.hpp, and "frugal", which says that memory is short.
#pragma once

#include "pairwise/reader.hpp"

namespace cudakern::projection {

using namespace pairwise;

constexpr int kMaxLayers = 4;

struct Projection : Numerics {
  PairModes modes;
  PairTensor x;
  Layer norm;
  std::vector<Linear> layers;
  std::vector<PairTensor> outputs;
};

/// Throws std::invalid_argument if the tensors do not make a projection.
Projection analyse(const Problem& problem);

Traits traits(const Problem& problem);

/// The catch-all, for any GPU, widths, strides and float type.
const Kernel& composed_kernel();

}  // namespace cudakern::projection
