// The tensor descriptors that the host code passes to the kernels which work pair by pair.
#pragma once

#include "core/kernel.hpp"
#include "cutlass/fast_math.h"
#include "sm90/params.hpp"

namespace cudakern::pairwise {

/// An address in one of a call's tensors or in its workspace, fixed when the call is planned.
struct Address {
  static constexpr int kAbsent = -1, kWorkspace = -2;
  int slot = kAbsent;
  int64_t offset = 0;
  char* data = nullptr;  // set by bind(); null if absent

  static Address in_workspace(int64_t offset) { return {kWorkspace, offset}; }
  Address after(int64_t bytes) const { return {slot, offset + bytes}; }

  char* at(const Call& call) const {
    if (slot == kAbsent) return nullptr;
    return (slot == kWorkspace ? call.workspace : static_cast<char*>(call.tensors[slot])) + offset;
  }
  void bind(const Call& call) { data = at(call); }
};

template <class... Bound>
void bind_all(const Call& call, Bound&... each) {
  (each.bind(call), ...);
}

/// The address of a tensor whose type is known only at run time.
struct TypedAddress : Address {
  DType dtype;
  int element_bytes;
};

/// A matrix, or a vector along `row`. Strides are in bytes.
struct Matrix : TypedAddress {
  int64_t row, column;
};

/// The parameters of a projection or a LayerNorm.
struct Layer {
  Matrix weight, bias;

  bool is_biased() const { return bias.slot != Address::kAbsent; }
  void bind(const Call& call) { bind_all(call, weight, bias); }
};

/// A pair tensor, (item, row, column, channel). An item is an index of the batch, and a pair is one
/// (row, column) of it, with all its channels. Strides are in bytes.
struct PairTensor : TypedAddress {
  int64_t item, row, column, channel;
  int width;
  int run;       // neighbouring channels that one thread takes: see channel_at()
  bool vectors;  // each run is 16 aligned bytes
  uint64_t policy = sm90::kEvictNormal;
};

/// Pairs are numbered along rows of a padded pitch, and taken in tiles of this many.
constexpr int kTilePairs = 64;
/// The pitch is a multiple of this, so that a warp's pairs lie in one row.
constexpr int kWarpPairs = 16;

/// The rectangle of pairs that one launch covers.
struct Grid {
  int rows, columns;
  int tiles;  // of all items
  cutlass::FastDivmod pitch, item_tiles;
};

}  // namespace cudakern::pairwise
