// A mask may hold any numbers, but fp16's scales leave room only for those up to 1. So the packing
// launch finds its peak, project divides by a power of two near that, and emit multiplies back.
#pragma once

#include "trimul/access.cuh"
#include "trimul/panel.hpp"

namespace cudakern::trimul {

/// Warp `index` of kMaskPeaks finds the largest finite magnitude in its rows.
__device__ __forceinline__ void find_mask_peak(const Pack& pack, int index) {
  constexpr int kEach = 8;
  const Pixels& mask = pack.mask;
  int lane = threadIdx.x % 32;
  float peak = 0;
  for (int64_t line = index; line < pack.items * pack.n; line += kMaskPeaks) {
    int64_t row = line / pack.n * mask.item + line % pack.n * mask.row;
    for (int first = lane; first < pack.n; first += 32 * kEach) {
      Fetched fetched[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        fetched[i] = {mask, row + min(first + 32 * i, pack.n - 1) * mask.column};
      }
#pragma unroll
      for (const Fetched& each : fetched) {
        float size = fabsf(each.value(mask));
        if (isfinite(size)) peak = fmaxf(peak, size);
      }
    }
  }
  // The bits of floats that are not negative are in the order of their values.
  uint32_t most = __reduce_max_sync(~0u, __float_as_uint(peak));
  if (lane == 0) reinterpret_cast<uint32_t*>(pack.mask_peaks.data)[index] = most;
}

/// The least power of two that the mask does not exceed; 1 if nobody looked. A whole warp calls it.
__device__ __forceinline__ float mask_bound(const Address& peaks) {
  if (!peaks.data) return 1;
  uint32_t most = 0;
#pragma unroll
  for (int i = 0; i < kMaskPeaks / 4; i += 32) {
    uint4 four = reinterpret_cast<const uint4*>(peaks.data)[i + threadIdx.x % 32];
    most = max(most, max(max(four.x, four.y), max(four.z, four.w)));
  }
  float bound = __uint_as_float((__reduce_max_sync(~0u, most) + 0x007fffff) & 0x7f800000);
  return bound > 0 ? bound : 1;
}

}  // namespace cudakern::trimul
