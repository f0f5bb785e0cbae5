// Which part of the product a block of a portable variant computes.
#pragma once

#include "matmul/mma.hpp"
#include "sm80/tiled_source.cuh"
#include "sm90/tile_scheduler.cuh"

namespace cudakern::matmul {

/// The ranges start at the tile, and may go on past it.
struct Job {
  sm80::Range rows, columns, depth;
  int batch[2], split;

  /// If groups share out M, the grid has the most tiles that they could need. The spare ones, and
  /// no others, get no rows.
  template <class Tiling>
  static CUTE_DEVICE Job of_this_block(const MmaParams& p) {
    sm90::Work work = sm90::TileScheduler(p.order, {1, 1}, {}).work();
    int m = p.gemm.m, k = p.gemm.k, width = p.fusion.is_gated ? Tiling::kN / 2 : Tiling::kN;
    Job job{
        {0, m},
        {work.n * width, int(p.gemm.n)},
        {work.first_k_tile * Tiling::kK, min(k, (work.first_k_tile + work.k_tiles) * Tiling::kK)},
        {work.batch[0], work.batch[1]},
        work.split};

    if (p.groups.mode == Groups::of_depth) {
      job.depth.end = 0;
      for (int group = 0; group <= work.batch[0]; ++group) {
        job.depth = {job.depth.end, p.groups.end(group, job.depth.end, k)};
      }
    } else if (p.groups.mode == Groups::of_rows) {
      int &group = job.batch[0], count = p.gemm.batch[0];
      for (; group < count; ++group) {
        int end = p.groups.end(group, job.rows.first, m);
        int tiles = (end - job.rows.first + Tiling::kM - 1) / Tiling::kM;
        if (work.m < tiles) {
          job.rows.end = end;
          break;
        }
        work.m -= tiles, job.rows.first = end;
      }
      if (group == count) job.depth.end = 0;  // the rows after the last group get zeros
    }
    job.rows.first = min(job.rows.first + int64_t{work.m} * Tiling::kM, int64_t{job.rows.end});
    return job;
  }
};

}  // namespace cudakern::matmul
