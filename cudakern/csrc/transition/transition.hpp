// The transition family: out = [x +] mask * dropout * down(hidden). z is LayerNorm(x), and hidden
// is one of
//
//   activation(up(z))               with no gate
//   activation(gate(z)) * up(z)
//   sigmoid(gate(z)) * values       with no up: the last stage of an attention layer
//
// Its tensors are x; a weight and a bias for each of the norm, up, gate and down; the mask; values;
// the dropout mask, with out's shape; and out, which may be x itself. The options are those of
// pairwise/reader.hpp, "activation", "residual", and "frugal", which says that memory is short.
#pragma once

#include "core/activation.hpp"
#include "pairwise/reader.hpp"

namespace cudakern::transition {

using namespace pairwise;

struct Transition : Numerics {
  PairModes modes;
  PairTensor x, mask, values, dropout, out;
  Layer norm;
  std::vector<Linear> first;  // the layer that is activated, and then up if that is the gate
  Linear down;
  Activation activation;
  bool residual;

  bool has_values() const { return values.slot != Address::kAbsent; }
  /// For each pair.
  int64_t products() const { return (first.size() * x.width + out.width) * int64_t{down.depth}; }
};

/// Throws std::invalid_argument if the tensors do not make a transition.
Transition analyse(const Problem& problem);

Traits traits(const Problem& problem);

/// The catch-all, for any GPU, widths, strides and float type.
const Kernel& composed_kernel();

}  // namespace cudakern::transition
