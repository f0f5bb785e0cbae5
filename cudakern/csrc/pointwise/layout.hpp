// The layout analysis of every pointwise kernel, built in or compiled at run time.
#pragma once

#include "core/kernel.hpp"
#include "pointwise/params.hpp"

namespace cudakern::pointwise {

/// As much of a problem as one launch can index with 32 bits. Nearly every problem is one piece.
struct Piece {
  int64_t first;  // the flat index of its first element
  int count;
  std::vector<Operand> operands;  // with no addresses
  std::vector<int64_t> offsets;   // of each operand's first element, in bytes

  /// How many chunks of `width` elements cover it, wherever the output starts.
  int64_t chunks(int width) const {
    return ceil_div(count + (operands[0].access == Access::shifted ? width - 1 : 0), width);
  }

  Operand at(int operand, void* tensor) const {
    Operand placed = operands[operand];
    placed.address = static_cast<char*>(tensor) + offsets[operand];
    return placed;
  }
};

/// The elements of a chunk.
inline int width_of(DType out) { return kVectorBytes / dtype_bytes(out); }

/// Numbers the elements in the order of the output's memory. The inputs are broadcast to its
/// shape, and an absent one is a number. An empty output has no pieces.
std::vector<Piece> lay_out(const Tensor& out, const std::vector<std::optional<Tensor>>& inputs);

}  // namespace cudakern::pointwise
