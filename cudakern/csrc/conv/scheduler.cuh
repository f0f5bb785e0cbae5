// Scheduler policy. Tiles of channels come fastest, so that the blocks in flight read the same
// pixels; then a transposed convolution's phases, which interleave in the output; then the columns.
// Phases differ in length, so each wave starts with another.
#pragma once

#include "conv/params.hpp"
#include "sm90/tile_scheduler.cuh"

namespace cudakern::conv {

using sm90::Cluster;
using sm90::Seat;
using sm90::Work;

CUTLASS_DEVICE int group_of(const Work& work) { return work.batch[0]; }
CUTLASS_DEVICE int phase_of(const Work& work) { return work.batch[1]; }

class Scheduler {
 public:
  using Params = SchedulerParams;

  CUTLASS_DEVICE Scheduler(const Params& params, Cluster cluster, Seat seat)
      : params_(params), cluster_(cluster), seat_(seat) {
    int shift = __ffs(cluster.size()) - 1;
    item_ = blockIdx.x >> shift;
    step_ = gridDim.x >> shift;
  }

  CUTLASS_DEVICE bool has_work(int ahead = 0) const {
    return item_ + ahead * step_ < params_.items;
  }
  CUTLASS_DEVICE bool is_last() const { return !has_work(1); }
  CUTLASS_DEVICE void advance() { item_ += step_; }

  /// Leaves only the tiles of one ping-pong consumer.
  CUTLASS_DEVICE void keep_every_second(int first) { item_ += first * step_, step_ *= 2; }

  /// `m` counts the tiles within a group.
  CUTLASS_DEVICE Work work(int ahead = 0) const {
    const Params& p = params_;
    Work work;
    int rest, row, phase, column;
    p.rows(rest, row, item_ + ahead * step_);
    p.phases(rest, phase, rest);
    p.columns(work.split, column, rest);
    p.phases(rest, work.batch[1], phase + p.wave_columns.div(column));
    p.group_rows(work.batch[0], row, row);
    work.m = row * cluster_.m + seat_.m;
    work.n = column * cluster_.n + seat_.n;

    int k_tiles = p.k_tiles[phase_of(work)];
    work.first_k_tile = work.split * k_tiles + min(work.split, p.longer_splits);
    work.k_tiles = k_tiles + (work.split < p.longer_splits);
    return work;
  }

 private:
  const Params& params_;
  Cluster cluster_;
  Seat seat_;
  int item_, step_;
};

}  // namespace cudakern::conv
