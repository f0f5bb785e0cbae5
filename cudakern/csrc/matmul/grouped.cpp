// The grouped Hopper variants' candidates, cost counts and plans.
#include "matmul/grouped.hpp"

#include <utility>

#include "core/arguments.hpp"
#include "matmul/cost.hpp"

namespace cudakern::matmul {
namespace {

Analysis accept(const Shape& shape, const Problem& problem) {
  Analysis analysis = analyse(problem);
  if (!analysis.groups.mode) throw Refusal("takes only grouped products");
  check_problem(shape, analysis);
  return analysis;
}

struct Choice {
  sm90::Cluster cluster;
  int swizzle;

  static Choice read(const Arguments& arguments) {
    ArgumentReader reader(arguments);
    Choice choice{{reader.take("cluster_m", 1, 4), reader.take("cluster_n", 1, 4)},
                  reader.take("swizzle", 1, 1024)};
    reader.finish();
    check_cluster(choice.cluster);
    return choice;
  }
};

/// A group may start at any element, and along the contiguous mode a TMA box cannot.
Operands operands_of(const Shape& shape, const Analysis& analysis, WorkspaceLayout& workspace) {
  if (analysis.groups.mode == Groups::of_rows)
    return {shape, analysis, false, Order::k_major, std::nullopt, 1, workspace};
  return {shape, analysis, false, Order::mn_major, Order::mn_major, 1, workspace};
}

/// Views an operand as one step of K, whose origin the first batch mode moves. See grouped.cuh.
sm90::TiledOperand::Matrices as_steps(sm90::TiledOperand::Matrices matrices, int step) {
  matrices.batch[0] = std::exchange(matrices.k, step);
  matrices.batch_strides[0] = matrices.pitch = std::max<int64_t>(matrices.pitch, kTmaAlignment / 2);
  return matrices;
}

}  // namespace

std::vector<Arguments> GroupedKernel::candidates(const Problem& problem,
                                                 const Device& device) const {
  Analysis analysis = accept(shape_, problem);
  const Gemm& gemm = analysis.gemm;
  max_group_tiles(analysis, shape_.m, shape_.n);
  std::vector<Arguments> found;
  for (sm90::Cluster cluster : kClusters) {
    bool fills = gemm.m > (cluster.m - 1) * shape_.m && gemm.n > (cluster.n - 1) * shape_.n;
    if (!fills || cluster.area() > 2 || cluster.k > 1) continue;
    int band =
        square_band(resident_clusters(device, cluster), shape_.m * cluster.m, shape_.n * cluster.n);
    found.push_back({{"cluster_m", cluster.m}, {"cluster_n", cluster.n}, {"swizzle", band}});
  }
  return found;
}

sm90::Counts GroupedKernel::counts(const Problem& problem, const Device& device,
                                   const Arguments& arguments) const {
  Analysis analysis = accept(shape_, problem);
  sm90::Cluster cluster = Choice::read(arguments).cluster;
  auto [groups, m, n, k] = Sizes::of(analysis, analysis.gemm);
  int height = shape_.m * cluster.m;
  int64_t rows = groups * ceil_div(m, height);
  // Real groups are uneven, and a group's last tile is half full on average.
  if (analysis.groups.mode == Groups::of_rows)
    rows = std::max(rows, groups * m / height + groups / 2);
  WorkspaceLayout workspace;
  double packing = pack_us(operands_of(shape_, analysis, workspace), device);
  return count(shape_, analysis,
               {analysis.gemm, cluster, rows * ceil_div(n, shape_.n * cluster.n), packing}, device);
}

Launches GroupedKernel::plan(const Problem& problem, const Device& device,
                             const Arguments& arguments) const {
  Analysis analysis = accept(shape_, problem);
  auto [cluster, band] = Choice::read(arguments);

  const Gemm& gemm = analysis.gemm;
  Groups::Mode mode = analysis.groups.mode;
  bool partitions_rows = mode == Groups::of_rows;
  WorkspaceLayout workspace;
  Operands operands = operands_of(shape_, analysis, workspace);
  auto tiled = [&](const Operand& operand, int rows, int sharers) {
    auto matrices = partitions_rows ? operand.matrices() : as_steps(operand.matrices(), shape_.k);
    return sm90::TiledOperand(matrices, rows, shape_.k, sharers);
  };
  sm90::TiledOperand a_tiles = tiled(operands.a, shape_.m, cluster.n),
                     b_tiles = tiled(operands.b, shape_.n, cluster.m);

  int groups = gemm.batch[0];
  GroupedParams fixed{{{}, mode},
                      {store_params(shape_, gemm, analysis), mode, groups},
                      {{},
                       groups,
                       int(partitions_rows ? gemm.m : gemm.k),
                       int(ceil_div(gemm.m, shape_.m * cluster.m)),
                       int(ceil_div(gemm.n, shape_.n * cluster.n)),
                       int(ceil_div(gemm.k, shape_.k)),
                       band},
                      cluster};
  TensorMapShape out_map =
      sm90::output_map(fixed.epilogue, {partitions_rows ? 1 : groups, 1}, shape_.n);
  int64_t tiles = max_group_tiles(analysis, shape_.m * cluster.m, shape_.n * cluster.n);
  LaunchShape launch = launch_shape(shape_, device, cluster, tiles);

  auto enqueue = [=](const Pointers& pointers, const Call& call) {
    GroupedParams params = fixed;
    params.loader.a = a_tiles.params(operands.a.enqueue(pointers.a, call));
    params.loader.b = b_tiles.params(operands.b.enqueue(pointers.b, call));
    params.scheduler.groups = pointers.groups;
    params.epilogue.out = pointers.out;
    if (params.epilogue.by_tma()) params.epilogue.map = out_map.encode(pointers.out);
    entry_.launch(launch, &params, call);
  };
  return repeat_over_outer_modes(analysis, workspace.bytes(), enqueue);
}

}  // namespace cudakern::matmul
