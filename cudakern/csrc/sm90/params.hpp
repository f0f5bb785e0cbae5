// The kernel parameters of the Hopper skeleton's policies. They are plain data, so that the host
// can plan a launch without CuTe.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cutlass/fast_math.h"

namespace cudakern::sm90 {

/// How the consumer warpgroups share the work.
enum class Schedule {
  solo,      // one warpgroup
  coop,      // two, each with half of every tile's rows
  pingpong,  // two, on alternate tiles: one stores while the other multiplies
};

/// The widest swizzled row (128, 64 or 32 bytes) that divides `extent` 16-bit elements.
CUTLASS_HOST_DEVICE constexpr int chunk_width(int extent) {
  return extent % 64 == 0 ? 64 : extent % 32 == 0 ? 32 : 16;
}

/// L2 cache hints for TMA. Data that will not be read again should be evicted first.
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

/// Rows of the accumulator that one warp holds for each 64-row wgmma.
constexpr int kWarpRows = 16;

/// A tile of up to this many columns is stored faster from registers than through shared memory.
constexpr int kNarrowTile = 32;

/// A thread block cluster's shape. The blocks in a row share a tile of A, and those in a column
/// share a tile of B. Its layers divide K, and share nothing: see cluster_sum.cuh.
struct Cluster {
  int m, n, k = 1;
  CUTLASS_HOST_DEVICE int area() const { return m * n; }
  CUTLASS_HOST_DEVICE int size() const { return area() * k; }
};

constexpr int kMaxLayers = 4;

struct SchedulerParams {
  int items;  // cluster-wide tiles, times splits, times batch items
  cutlass::FastDivmod tiles, splits, inner_batch;
  cutlass::FastDivmod band_tiles, band_width, last_band_width;
  int bands, band_length;
  bool bands_of_columns;
  int k_tiles_per_split, longer_splits;  // of each layer; the first `longer_splits` take one more
};

/// How the blocks that share a tile divide the work of loading it into a stage.
struct TileLoad {
  CUtensorMap map;
  int chunks;
  int slice_rows;  // of each chunk, for each block
  int last_slice;  // the row at which the last block's slice starts
  int bytes;       // from all of them together
};

struct OperandParams {
  TileLoad whole, last;  // the last tile along M or N may be ragged
  int last_tile;
  bool k_major;
  int batch_steps[2];  // 0 where the operand is broadcast, else 1
  uint64_t policy = kEvictNormal;
};

struct LoaderParams {
  OperandParams a, b;
};

enum class Store {
  tma_rows,     // 16-bit, aligned rows
  tma_columns,  // 16-bit, aligned columns
  scalar,       // 16-bit, any strides
  float_pairs,  // 32-bit, aligned rows
  float_scalar  // 32-bit, any strides
};

struct EpilogueParams {
  CUtensorMap map;  // if by_tma()
  Store store;
  void* out;
  int m, n;
  int64_t row_stride, column_stride, batch_strides[2], split_stride;

  CUTLASS_HOST_DEVICE bool by_tma() const {
    return store == Store::tma_rows || store == Store::tma_columns;
  }
};

template <class Loader, class Scheduler, class Epilogue>
struct KernelParams {
  Loader loader;
  Epilogue epilogue;
  Scheduler scheduler;
  Cluster cluster;
};

}  // namespace cudakern::sm90
