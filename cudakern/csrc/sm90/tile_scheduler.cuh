// Scheduler policy: which tile, and which range of K, each block computes next.
//
// Cluster c takes work items c, c + clusters, ... so calls share no state, and the order of each
// sum is fixed. Tiles are numbered along bands, so that those in flight form a near-square whose
// operands stay in L2. Odd bands run backwards, to start where the previous one ended.
//
//   band 0:  0  2  4  6
//            1  3  5  7
//   band 1: 14 12 10  8
//           15 13 11  9
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "sm90/params.hpp"

namespace cudakern::sm90 {

struct Work {
  int m, n;  // in tiles; may lie past the edge, to complete a cluster
  int batch[2];
  int split;
  int first_k_tile, k_tiles;
};

/// A block's coordinate in its layer of the cluster. Its rank there is m + n * cluster.m.
struct ClusterCoord {
  int m, n;

  static CUTLASS_DEVICE ClusterCoord of_this_block(Cluster cluster) {
    int rank = blockIdx.x & (cluster.area() - 1);  // a layer's sides are powers of two
    return {rank & (cluster.m - 1), rank >> (__ffs(cluster.m) - 1)};
  }

  // These two read a special register at each use, which saves holding their results.
  static CUTLASS_DEVICE int layer(Cluster cluster) {
    return cute::block_rank_in_cluster() >> (__ffs(cluster.area()) - 1);
  }
  static CUTLASS_DEVICE int first_of_layer(Cluster cluster) {
    return cute::block_rank_in_cluster() & -cluster.area();
  }

  /// The multicast masks of this block's row of the cluster, and of its column.
  CUTLASS_DEVICE uint16_t row_mask(Cluster cluster) const {
    uint32_t every_mth = cluster.m == 1 ? 0xffff : cluster.m == 2 ? 0x5555 : 0x1111;
    return (every_mth & ((1 << cluster.area()) - 1)) << (m + first_of_layer(cluster));
  }
  CUTLASS_DEVICE uint16_t column_mask(Cluster cluster) const {
    return ((1 << cluster.m) - 1) << (n * cluster.m + first_of_layer(cluster));
  }
};

/// Steps through one cluster's work items. A scheduler adds `work()`, which decodes the current
/// one.
template <class Params_>
class StaticScheduler {
 public:
  using Params = Params_;

  CUTLASS_DEVICE StaticScheduler(const Params& params, Cluster cluster, ClusterCoord cluster_coord)
      : params_(params), cluster_(cluster), cluster_coord_(cluster_coord) {
#if __CUDA_ARCH__ >= 900
    item_ = __clusterIdx().x, step_ = __clusterGridDimInClusters().x;
#else
    item_ = blockIdx.x, step_ = gridDim.x;
#endif
  }

  CUTLASS_DEVICE bool has_work(int ahead = 0) const {
    return item_ + ahead * step_ < params_.items;
  }
  CUTLASS_DEVICE bool is_last() const { return !has_work(1); }
  CUTLASS_DEVICE void advance() { item_ += step_; }

  /// Restricts the iteration to the tiles of one ping-pong consumer.
  CUTLASS_DEVICE void keep_every_second(int first) { item_ += first * step_, step_ *= 2; }

 protected:
  const Params& params_;
  Cluster cluster_;
  ClusterCoord cluster_coord_;
  int item_, step_;
};

class TileScheduler : public StaticScheduler<SchedulerParams> {
 public:
  using StaticScheduler::StaticScheduler;

  CUTLASS_DEVICE Work work() const {
    const Params& p = params_;
    Work work;
    int rest, tile, batch, band, in_band, along, across;
    p.tiles(rest, tile, item_);
    p.splits(batch, work.split, rest);
    p.inner_batch(work.batch[1], work.batch[0], batch);

    p.band_tiles(band, in_band, tile);
    if (band == p.bands - 1) {
      p.last_band_width(along, across, in_band);
    } else {
      p.band_width(along, across, in_band);
    }
    if (band & 1) along = p.band_length - 1 - along;
    across += band * p.band_width.divisor;
    work.m = (p.bands_of_columns ? along : across) * cluster_.m + cluster_coord_.m;
    work.n = (p.bands_of_columns ? across : along) * cluster_.n + cluster_coord_.n;

    int piece = work.split * cluster_.k + ClusterCoord::layer(cluster_);
    work.first_k_tile = piece * p.k_tiles_per_split + min(piece, p.longer_splits);
    work.k_tiles = p.k_tiles_per_split + (piece < p.longer_splits);
    return work;
  }
};

}  // namespace cudakern::sm90
