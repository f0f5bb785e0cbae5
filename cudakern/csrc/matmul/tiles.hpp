// What the planners of the tensor-core variants share: how tiles cover a problem, and how a kernel
// reaches its operands and its output.
#pragma once

#include <set>

#include "core/driver.hpp"
#include "matmul/params.hpp"
#include "matmul/passes.hpp"
#include "sm90/tile_grid.hpp"
#include "sm90/tiled_operand.hpp"
#include "sm90/tiled_output.hpp"

namespace cudakern::matmul {

/// A variant's constants.
struct Shape {
  Arithmetic arithmetic;
  int m, n, k;
  unsigned threads;
};

/// Throws Refusal unless the dtypes are this arithmetic's, and the sizes fit the kernel's counts.
void check_problem(const Shape& shape, const Analysis& analysis);

inline constexpr sm90::Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};
void check_cluster(sm90::Cluster cluster);
int resident_clusters(const Device& device, sm90::Cluster cluster);
LaunchShape launch_shape(const Shape& shape, const Device& device, sm90::Cluster cluster,
                         int64_t items);

/// The band width, a power of two, at which the tiles in flight form the nearest to a square.
int square_band(int resident, int tile_across, int tile_along);

/// No split, and those that fill the GPU, on which `resident` tiles run at once.
std::set<int> splits_to_try(const Shape& shape, const sm90::TileGrid& grid, int resident);

/// Throws Refusal unless the kernel can count the pieces of a split that `reduce` describes.
void check_split(const sm90::TileGrid& grid, const Reduce& reduce);

/// The most tiles of this size that any offsets can make of a grouped product. Throws Refusal.
int64_t most_group_tiles(const Analysis& analysis, int tile_rows, int tile_columns);

/// An operand in aligned lines: in place, or from a packed copy in the workspace.
class Operand {
 public:
  /// `needed` is the order that the kernel insists on, if any.
  Operand(const Shape& shape, const Gemm& gemm, int64_t rows, Strides strides, const Part& part,
          std::optional<Order> needed, int terms, WorkspaceLayout& workspace);

  const sm90::TiledOperand::Matrices& matrices() const { return matrices_; }
  /// Packs if it must, and gives the address to read.
  const void* enqueue(const void* address, const Call& call) const;

 private:
  sm90::TiledOperand::Matrices matrices_;
  std::optional<Pack> pack_;
  int64_t offset_ = 0;
};

/// All but the address and the map.
sm90::EpilogueParams store_params(const Shape& shape, const Gemm& gemm, const Analysis& analysis);

}  // namespace cudakern::matmul
