// Counts a problem's tiles on the host, and fills in the parameters that give TileScheduler their
// order.
#pragma once

#include <algorithm>

#include "core/problem.hpp"
#include "sm90/params.hpp"

namespace cudakern::sm90 {

/// The kernel counts rows, columns and work items in 32 bits, and a count may pass its end by a
/// cluster or a grid.
constexpr int64_t kMaxCount = (int64_t{1} << 31) - 4096;

struct TileGrid {
  int64_t rows, columns;  // in cluster-wide tiles
  int64_t k_tiles;
  int64_t batch[2];
  int layers = 1;  // of a cluster

  int64_t tiles() const { return rows * columns * batch[0] * batch[1]; }

  SchedulerParams order(int splits, int band_width, bool bands_of_columns) const {
    int breadth = bands_of_columns ? columns : rows;
    int length = bands_of_columns ? rows : columns;
    int width = std::min(band_width, breadth);
    SchedulerParams params;
    params.items = tiles() * splits;
    params.tiles = cutlass::FastDivmod(rows * columns);
    params.splits = cutlass::FastDivmod(splits);
    params.inner_batch = cutlass::FastDivmod(batch[0]);
    params.bands = ceil_div(breadth, width);
    params.band_length = length;
    params.band_tiles = cutlass::FastDivmod(width * length);
    params.band_width = cutlass::FastDivmod(width);
    params.last_band_width = cutlass::FastDivmod(breadth - (params.bands - 1) * width);
    params.bands_of_columns = bands_of_columns;
    params.k_tiles_per_split = k_tiles / (splits * layers);
    params.longer_splits = k_tiles % (splits * layers);
    return params;
  }
};

}  // namespace cudakern::sm90
