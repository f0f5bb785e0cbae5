// The layout in which the tensor-core kernels read the bias and the mask, and the passes that come
// before them.
//
// A tile is 64 queries by 64 keys, and a step is half of its keys. A thread's 16 logits in a step
// are those of pairwise/fragment.cuh, with queries for pairs and keys for positions.
//
//   bias        (batch, head, key tile, query tile, step, vector, thread) of float4, times a unit.
//               Past the last key it is -infinity
//   mask        (batch, key tile, row, quad lane, step, 8 keys): 0xffff to keep a key, or 0
//   summaries   (batch, row)
//   values      (batch, head, key tile, row, step, channel, 32 keys), swizzled. Only for TF32 on
//               wgmma. Eight channels of ones follow. Of every 8 keys, the even ones come first
#pragma once

#include "attention/attention.hpp"

namespace cudakern::attention {

constexpr int kTileQueries = 64, kTileKeys = 64, kStepKeys = 32;
constexpr int kBiasTileBytes = kTileQueries * kTileKeys * sizeof(float);
constexpr int kMaskTileBytes = kTileKeys * sizeof(uint16_t);
constexpr int kTransposedWidth = 32;
constexpr int kTransposedTileBytes = (kTransposedWidth + 8) * kTileKeys * sizeof(float);
constexpr float kLog2E = 1.4426950408889634f;

/// What one row's mask amounts to.
struct alignas(16) RowSummary {
  int steps;            // up to the last key that it keeps
  bool has_holes;       // it masks a key within those steps
  char zeros[11] = {};  // a summary is read whole, so it is written whole
};

struct Tiles {
  int key_tiles;
  int query_tiles, rows;  // padded to whole blocks
  Address bias, mask, summaries, values;

  CUTLASS_HOST_DEVICE char* bias_at(int64_t head_of_batch, int key_tile, int query_tile) const {
    return bias.data +
           ((head_of_batch * key_tiles + key_tile) * query_tiles + query_tile) * kBiasTileBytes;
  }

  CUTLASS_HOST_DEVICE char* mask_at(int64_t batch, int key_tile, int row) const {
    return mask.data + ((batch * key_tiles + key_tile) * rows + row) * kMaskTileBytes;
  }

  CUTLASS_HOST_DEVICE char* values_at(int64_t head_of_batch, int key_tile, int row) const {
    return values.data +
           ((head_of_batch * key_tiles + key_tile) * rows + row) * kTransposedTileBytes;
  }

  CUTLASS_HOST_DEVICE RowSummary* summary_at(int64_t batch, int row) const {
    return reinterpret_cast<RowSummary*>(summaries.data) + batch * rows + row;
  }

  void bind(const Call& call) { bind_all(call, bias, mask, summaries, values); }
};

/// Fills the tiles, and lets the next kernel launch early.
Step pack_tiles(const Attention& attention, const Tiles& tiles, float unit);

/// Copies q, k or v to `to`, which is dense, has rows of whole vectors, and may have fewer bits.
Step copy_heads(const Attention& attention, int positions, const HeadTensor& from,
                const HeadTensor& to);

}  // namespace cudakern::attention
