// The planning that the tensor-core variants share: how tiles cover a problem, and how a kernel
// reads its operands and writes its output.
#pragma once

#include <set>

#include "core/driver.hpp"
#include "matmul/params.hpp"
#include "matmul/passes.hpp"
#include "sm90/cost.hpp"
#include "sm90/tile_grid.hpp"
#include "sm90/tiled_operand.hpp"
#include "sm90/tiled_output.hpp"

namespace cudakern::matmul {

/// A variant's constants.
struct Shape {
  Arithmetic arithmetic;
  int m, n, k;
  unsigned threads;
  int stages;
  sm90::Schedule schedule;  // only on the Hopper skeleton
  bool rounds_a = false;    // its A is float32, and the arithmetic is 16-bit
};

/// The base of the planners of the variants on the Hopper skeleton.
class Sm90Kernel : public Kernel, public sm90::Fitted {
 public:
  template <class Params>
  Sm90Kernel(Shape shape, void (*function)(Params), int shared_bytes)
      : shape_(shape), entry_(function, shared_bytes) {}

  const sm90::Prices& prices() const final;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const final {
    return sm90::price(counts(problem, device, arguments), prices());
  }

 protected:
  Shape shape_;
  Entry entry_;
};

/// Throws Refusal unless the dtypes are this arithmetic's, and the sizes fit the kernel's counts.
void check_problem(const Shape& shape, const Analysis& analysis);

inline constexpr sm90::Cluster kClusters[] = {{1, 1},    {2, 1},    {1, 2},    {2, 2},
                                              {4, 1},    {1, 4},    {1, 1, 2}, {2, 1, 2},
                                              {1, 2, 2}, {1, 1, 3}, {1, 1, 4}};
void check_cluster(sm90::Cluster cluster);
int resident_clusters(const Device& device, sm90::Cluster cluster);
LaunchShape launch_shape(const Shape& shape, const Device& device, sm90::Cluster cluster,
                         int64_t items);

/// The band width, a power of two, at which the tiles in flight are nearest to a square.
int square_band(int resident, int tile_across, int tile_along);

/// 1, and the splits along K that fill a GPU which runs `resident` tiles at once.
std::set<int> splits_to_try(const Shape& shape, const sm90::TileGrid& grid, int resident);

/// Throws Refusal unless the kernel can count the pieces of a split that `reduce` describes.
void check_split(const sm90::TileGrid& grid, const Reduce& reduce);

/// The most tiles of this size that any offsets can make of a grouped product. Throws Refusal.
int64_t max_group_tiles(const Analysis& analysis, int tile_rows, int tile_columns);

/// An operand whose lines are aligned. It is read in place if it can be, and otherwise from a
/// packed copy in the workspace.
class Operand {
 public:
  /// `role` is kA, kB or kUp. `needed` is the order that the kernel requires, if any.
  Operand(const Shape& shape, const Analysis& analysis, Role role, std::optional<Order> needed,
          int terms, WorkspaceLayout& workspace);

  const sm90::TiledOperand::Matrices& matrices() const { return matrices_; }
  const std::optional<Pack>& pack() const { return pack_; }
  /// Enqueues the packing kernel if there is one, and returns the address to read.
  const void* enqueue(const void* address, const Call& call) const;

 private:
  sm90::TiledOperand::Matrices matrices_;
  std::optional<Pack> pack_;
  int64_t offset_ = 0;
};

/// A product's operands in the kernel's order, in which `a` is the problem's b if they are swapped.
struct Operands {
  /// `a_order` and `b_order` are the orders that the kernel requires, if any. Up is read as B is.
  Operands(const Shape& shape, const Analysis& analysis, bool is_swapped,
           std::optional<Order> a_order, std::optional<Order> b_order, int b_terms,
           WorkspaceLayout& workspace);

  Operand a, b;
  std::optional<Operand> up;
};

/// The parameters for storing the output, except for its address and its tensor map.
sm90::EpilogueParams store_params(const Shape& shape, const Gemm& gemm, const Analysis& analysis);

}  // namespace cudakern::matmul
