// Epilogue policy for the weight's gradient: stores one split's fp32 sums from the registers.
#pragma once

#include "conv/scheduler.cuh"
#include "sm90/tiling.cuh"

namespace cudakern::conv {

template <class Tiling>
class PartialEpilogue {
 public:
  using Params = PartialEpilogueParams;
  using Courier = void;
  struct Storage {};
  struct Fetched {};

  static CUTLASS_DEVICE void prefetch(const Params&) {}

  CUTLASS_DEVICE PartialEpilogue(const Params& params, Storage&, int warp)
      : params_(params),
        first_row_(warp % (4 * Tiling::kConsumersPerTile) * sm90::kWarpRows +
                   threadIdx.x % 32 / 4) {}

  CUTLASS_DEVICE Fetched fetch(const Work&) const { return {}; }
  CUTLASS_DEVICE void finish() const {}

  CUTLASS_DEVICE void store(const Work& work, const typename Tiling::Accumulator& sums,
                            Fetched) const {
    const Params& p = params_;
    int first_column = work.n * Tiling::kN + threadIdx.x % 4 * 2;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < 2 * Tiling::kPasses; ++r) {
      int row = work.m * Tiling::kM + r / 2 * Tiling::kPassRows + r % 2 * 8 + first_row_;
      int64_t line = int64_t{work.split} * p.channels + group_of(work) * p.group_channels + row;
      float* to = p.sums + line * p.pitch + first_column;
      int columns = row < p.group_channels ? p.columns - first_column : 0;
      CUTLASS_PRAGMA_UNROLL
      for (int column = 0; column < Tiling::kN; column += 8) {
        int i = column / 2 + r % 2 * 2;
        if (column < columns) {
          *reinterpret_cast<float2*>(to + column) = {sums(i, r / 2, 0), sums(i + 1, r / 2, 0)};
        }
      }
    }
  }

 private:
  const Params& params_;
  int first_row_;
};

}  // namespace cudakern::conv
