// Loads a warp's 16-bit pairs through shared memory, a tile ahead.
//
// A fragment's own loads take half a cache line each, and a prefetch asks for the line once more.
// With few outputs, those requests bound the kernel in L2. These copies ask for each line once.
#pragma once

#include "pairwise/fragment_io.cuh"
#include "sm80/copy.cuh"
#include "sm80/shape.hpp"

namespace cudakern::projection {

using namespace pairwise;

template <class Element, int kWidth>
class StagedPairs {
  static constexpr int kVectors = kWidth / 8, kLineBytes = kVectors * sm80::kVectorBytes;

 public:
  static constexpr int kWarpBytes = kWarpPairs * kLineBytes;

  /// `first` has kWarpBytes for each warp of the block.
  CUTLASS_DEVICE explicit StagedPairs(char* first)
      : own_(cute::cast_smem_ptr_to_uint(first) + cutlass::canonical_warp_idx_sync() * kWarpBytes) {
  }

  CUTLASS_DEVICE void request(const PairTensor& x, const Grid& grid, const PairCoord& coord) const {
    int lane = thread_index() % 32, vector = lane % kVectors;
    int bytes = 8 * vector < x.width ? sm80::kVectorBytes : 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWarpPairs; i += 32 / kVectors) {
      int pair = i + lane / kVectors;
      sm80::copy_async(address(pair, vector),
                       {x.data + coord.offset<uint32_t>(grid, x, pair) + vector * bytes, bytes});
    }
    cute::cp_async_fence();
  }

  /// Waits for the requested pairs. The next ones may be requested after this.
  CUTLASS_DEVICE Slabs<kWidth / kSlabChannels> take() const {
    cute::cp_async_wait<0>();
    __syncwarp();
    Slabs<kWidth / kSlabChannels> slabs;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWidth / 16; ++i) {
      int second = i % 2, group = i / 2;
      void* at = __cvta_shared_to_generic(address(pair_in_warp(second), 4 * group + quad_lane()));
      Group values = Vectors<Element>::widen({*static_cast<uint4*>(at)});
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j)
        slabs[group / 2][fragment_index(second, group % 2, j)] = values[j];
    }
    __syncwarp();
    return slabs;
  }

 private:
  /// Two neighbouring pairs' groups are read together, so they lie in different banks.
  CUTLASS_DEVICE uint32_t address(unsigned pair, unsigned vector) const {
    return own_ + pair * kLineBytes + (vector ^ pair % 2 * 4) * sm80::kVectorBytes;
  }

  uint32_t own_;
};

}  // namespace cudakern::projection
