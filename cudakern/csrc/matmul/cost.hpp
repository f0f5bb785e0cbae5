// The terms that the matmul variants' cost estimates share. Times are in microseconds.
//
// An estimate covers one Gemm. The host's loop over outer modes multiplies every variant's time
// alike, so it is left out.
#pragma once

#include "matmul/tiles.hpp"

namespace cudakern::matmul {

/// A product's sizes. Only the GPU knows the sizes of groups, so they count as an even batch.
struct Sizes {
  int64_t batch, m, n, k;

  /// `gemm` is the analysis's, swapped or not. In a gated product, N counts both gate and up.
  static Sizes of(const Analysis& analysis, const Gemm& gemm);
};

/// The least that the product reads from memory and writes to it.
double moved_bytes(const Analysis& analysis);

/// The time of the kernels that pack those operands which cannot be read in place.
double pack_us(const Operands& operands, const Device& device);

/// What a planner has decided about a launch on the Hopper skeleton.
struct Sm90Launch {
  Gemm gemm;  // as the kernel sees it, swapped or not
  sm90::Cluster cluster;
  int64_t items;  // cluster-wide tiles, times splits, times batch items
  double pack_us;
  int split = 1;
  bool transposes_stages = false, splits_terms = false;
  int skipped_columns = 0;  // of a narrowed tile: they are loaded, but not multiplied
};

sm90::Counts count(const Shape& shape, const Analysis& analysis, const Sm90Launch& launch,
                   const Device& device);

}  // namespace cudakern::matmul
