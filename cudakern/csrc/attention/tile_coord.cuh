// A thread's 16 logits in a tile of the packed bias, where each half of a block takes a step.
#pragma once

#include "attention/tiles.hpp"
#include "core/driver.hpp"

namespace cudakern::attention {

class TileCoord {
 public:
  const int head;  // counted through the batch

  __device__ TileCoord(const Tiles& tiles, int tile)
      : head(tile / tiles.query_tiles / tiles.key_tiles),
        query_(tile % tiles.query_tiles * kTileQueries + thread() / 32 * 16 + thread() % 32 / 4),
        key_(tile / tiles.query_tiles % tiles.key_tiles * kTileKeys + step() * kStepKeys +
             thread() % 4 * 2) {}

  __device__ int query(int i) const { return query_ + i / 2 % 2 * 8; }
  __device__ int key(int i) const { return key_ + i / 4 * 8 + i % 2; }

  /// Where the tile has logits 4i to 4i + 3, in float4s.
  static __device__ int vector(int i) { return (4 * step() + i) * kWarpgroupThreads + thread(); }

 private:
  static __device__ int step() { return threadIdx.x / kWarpgroupThreads; }
  static __device__ int thread() { return threadIdx.x % kWarpgroupThreads; }

  int query_, key_;
};

}  // namespace cudakern::attention
