// Turns an N-major fp32 stage of B into a K-major one, in place, since TF32 wgmma reads no other.
//
// In either order, each 32 columns of B fill the same chunk: 32 swizzled lines of 32 words. A lane
// takes a block of 4 x 4 words, and writes it to the mirrored place. The eight blocks (j ^ d, j)
// mirror onto each other and lie in different banks, so eight lanes take them for each d.
#pragma once

#include "core/warpgroups.cuh"
#include "cutlass/arch/barrier.h"

namespace cudakern::matmul {

/// All the warps that share a tile call this, and leave when the whole stage is ready for wgmma.
template <class Tiling>
CUTLASS_DEVICE void transpose_stage(void* stage, int consumer) {
  constexpr int kWarps = 4 * Tiling::kConsumersPerTile, kHalfChunks = Tiling::kN / 16;
  static_assert(kHalfChunks % kWarps == 0, "each warp takes as many half chunks");
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % kWarps;
  int column = lane % 8, row = column ^ (warp % 2 * 4 + lane / 8);
  auto at = [](int line, int block) { return line * 8 + (block ^ line % 8); };

  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kHalfChunks / kWarps; ++i) {
    uint4* chunk = static_cast<uint4*>(stage) + (i * kWarps + warp) / 2 * 32 * 8;
    uint4 a = chunk[at(4 * row, column)], b = chunk[at(4 * row + 1, column)];
    uint4 c = chunk[at(4 * row + 2, column)], d = chunk[at(4 * row + 3, column)];
    __syncwarp();
    chunk[at(4 * column, row)] = {a.x, b.x, c.x, d.x};
    chunk[at(4 * column + 1, row)] = {a.y, b.y, c.y, d.y};
    chunk[at(4 * column + 2, row)] = {a.z, b.z, c.z, d.z};
    chunk[at(4 * column + 3, row)] = {a.w, b.w, c.w, d.w};
  }
  cutlass::arch::fence_view_async_shared();
  sync_warpgroups<Tiling::kConsumersPerTile>(consumer / Tiling::kConsumersPerTile);
}

}  // namespace cudakern::matmul
