// What the tensor-core stages share: a block keeps some steps of a panel resident in shared
// memory, and each of its warpgroups works through tiles of pairs independently.
//
// There is no producer warp and no pipeline. The warpgroups drift out of phase, so that one loads
// while another multiplies and a third applies its gates. Weights that do not fit in shared memory
// are divided among neighbouring blocks, which then read the same pairs at about the same time, all
// but one from L2.
#pragma once

#include "core/shared_memory.cuh"
#include "core/warpgroups.cuh"
#include "pairwise/fragment_io.cuh"
#include "pairwise/stage.hpp"

namespace cudakern::pairwise {

/// Steps first .. first + count - 1 of a panel.
struct StepRange {
  int first, count;
};

/// A warpgroup's tiles. Neighbouring tiles go to different blocks, so a small grid fills the GPU.
struct WarpgroupScheduler {
  const Partition& partition;
  int warpgroup, warp;  // `warp` counts within the warpgroup
  int part, tile, stride;

  CUTLASS_DEVICE WarpgroupScheduler(const Partition& of, int warpgroups)
      : partition(of), stride(warpgroups * of.blocks_per_part) {
    int index = cutlass::canonical_warp_idx_sync(), block;
    warpgroup = index / 4, warp = index % 4;
    of.parts(block, part, blockIdx.x);
    tile = warpgroup * of.blocks_per_part + block;
  }

  /// This block's steps in one rotation: see Partition::rotations.
  CUTLASS_DEVICE StepRange range(int steps, int rotation) const {
    int first = partition.parts.div(part * steps + rotation);
    return {first, partition.parts.div((part + 1) * steps + rotation) - first};
  }

  /// Its steps in all rotations.
  CUTLASS_DEVICE StepRange range(int steps) const {
    StepRange earliest = range(steps, 0), latest = range(steps, partition.rotations - 1);
    return {earliest.first, latest.first + latest.count - earliest.first};
  }

  CUTLASS_DEVICE int next() const { return tile + stride; }
  CUTLASS_DEVICE bool has(int which) const { return which < partition.grid.tiles; }
  CUTLASS_DEVICE PairCoord coord(int which) const { return {partition.grid, which, warp}; }

  /// Prefetches a tile into L2, if there is such a tile.
  CUTLASS_DEVICE void prefetch(const PairTensor& pairs, int which) const {
    if (has(which)) prefetch_pairs(pairs, partition.grid, coord(which));
  }

  CUTLASS_DEVICE void sync() const { sync_warpgroups(warpgroup); }
};

/// A step's biases, from its constants in bf16.
CUTLASS_DEVICE Fragment biases(const char* constants) {
  Fragment accumulator;
  auto* own = reinterpret_cast<const float4*>(constants) + quad_lane();
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2 * kVec2s; i += 4) {
    float4 four = own[i];
    accumulator[i] = four.x, accumulator[i + 1] = four.y, accumulator[i + 2] = four.z,
    accumulator[i + 3] = four.w;
  }
  return accumulator;
}

/// In fp16, undoes the scales of the pairs and of a step's columns, and adds the biases.
CUTLASS_DEVICE void unscale(const char* constants, Fragment& accumulator, PerPair unscales) {
  auto* own = reinterpret_cast<const float4*>(constants) + quad_lane();
  for_each_vec2(accumulator, [&](int vec2, float2 sum) {
    float4 columns = own[vec2 / 2 * 4];
    float pair = unscales[vec2 % 2];
    return float2{sum.x * pair * columns.x + columns.z, sum.y * pair * columns.y + columns.w};
  });
}

/// A range of a panel's steps in shared memory. Steps are counted from the first of the range.
template <class Math>
class ResidentWeights {
  using Gpu = typename Math::Gpu;

 public:
  const StepRange range;

  /// Allocates the matrices upwards from `low`, and the rest downwards from `high`.
  CUTLASS_DEVICE ResidentWeights(const Panel& panel, StepRange of, char*& low, char*& high)
      : range(of), panel_(panel), matrices_(low) {
    low += of.count * panel.step_bytes;
    table_ = high -= panel.table_bytes;
    constants_ = high -= of.count * kConstantBytes;
  }

  /// Calls `copy(from, to, bytes)` for the matrices and the constants of `count` steps, and with
  /// step 0 for the table.
  template <class Copy>
  CUTLASS_DEVICE void for_each_copy(int step, int count, Copy copy) const {
    auto copy_steps = [&](const Address& from, char* to, int bytes) {
      copy(from.data + int64_t{range.first + step} * bytes, to + step * bytes, count * bytes);
    };
    if (step == 0 && panel_.table_bytes) copy(panel_.table.data, table_, panel_.table_bytes);
    copy_steps(panel_.matrices, matrices_, panel_.step_bytes);
    copy_steps(panel_.constants, constants_, kConstantBytes);
  }

  CUTLASS_DEVICE int bytes(int step, int count) const {
    return count * (panel_.step_bytes + kConstantBytes) + (step == 0 ? panel_.table_bytes : 0);
  }

  CUTLASS_DEVICE char* table() const { return table_; }
  CUTLASS_DEVICE char* constants(int step) const { return constants_ + step * kConstantBytes; }

  /// Where the rows are streamed, the table may be too large for shared memory.
  CUTLASS_DEVICE const char* table_in_memory() const {
    __builtin_assume(__isGlobal(panel_.table.data));
    return panel_.table.data;
  }

  /// The index of a step's first slab.
  CUTLASS_DEVICE int slab_of(int step) const { return step * (panel_.step_bytes / kSlabBytes); }

  /// Returns `multiply(accumulator)` for a step's initial accumulator: its biases, or zeros. The
  /// zeros have a call of their own, in which they cost no instruction.
  template <class Multiply>
  CUTLASS_DEVICE Fragment with_initial_accumulator(int step, Multiply multiply) const {
    if (Math::kIsScaled || !panel_.is_biased) return multiply(Fragment{});
    return multiply(biases(constants(step)));
  }

  /// Issues the MMAs that add kCount slabs' products to `accumulator`. `operands(i)` gives product
  /// i's packed A operand, and its slab within the panel.
  template <int kCount, class Operands>
  CUTLASS_DEVICE void start(Fragment& accumulator, Operands operands) const {
    Gpu::template start<typename Math::Element, kCount>(matrices_, accumulator, operands);
  }

  static CUTLASS_DEVICE void wait(Fragment& accumulator) { Gpu::wait(accumulator); }

  CUTLASS_DEVICE void finish(int step, Fragment& accumulator, PerPair unscales = {1, 1}) const {
    if constexpr (Math::kIsScaled) unscale(constants(step), accumulator, unscales);
  }

 private:
  const Panel& panel_;
  char *matrices_, *constants_, *table_;
};

/// __syncthreads(), before which each warp reads a different cache line of the kernel parameters.
/// The block would otherwise miss on those lines one after the other.
template <class Params>
CUTLASS_DEVICE void sync_and_prefetch_params(const Params& params) {
  int word = min(threadIdx.x / 32 * 16, unsigned{sizeof(Params) / 4 - 1});
  __syncthreads_or(reinterpret_cast<const int*>(&params)[word]);
}

}  // namespace cudakern::pairwise
