#include "matmul/grouped.hpp"

#include <utility>

#include "core/arguments.hpp"

namespace cudakern::matmul {
namespace {

Analysis accept(const Shape& shape, const Problem& problem) {
  Analysis analysis = analyse(problem);
  if (!analysis.groups.mode) throw Refusal("takes only grouped products");
  check_problem(shape, analysis);
  return analysis;
}

/// One step's length of K, at an origin that the first batch mode moves: see grouped.cuh.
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
  most_group_tiles(analysis, shape_.m, shape_.n);
  std::vector<Arguments> found;
  for (sm90::Cluster cluster : kClusters) {
    bool fills = gemm.m > (cluster.m - 1) * shape_.m && gemm.n > (cluster.n - 1) * shape_.n;
    if (!fills || cluster.size() > 2) continue;
    int band =
        square_band(resident_clusters(device, cluster), shape_.m * cluster.m, shape_.n * cluster.n);
    found.push_back({{"cluster_m", cluster.m}, {"cluster_n", cluster.n}, {"swizzle", band}});
  }
  return found;
}

Launches GroupedKernel::plan(const Problem& problem, const Device& device,
                             const Arguments& arguments) const {
  Analysis analysis = accept(shape_, problem);
  ArgumentReader reader(arguments);
  sm90::Cluster cluster{reader.take("cluster_m", 1, 4), reader.take("cluster_n", 1, 4)};
  int band = reader.take("swizzle", 1, 1024);
  reader.finish();
  check_cluster(cluster);

  const Gemm& gemm = analysis.gemm;
  Groups::Mode mode = analysis.groups.mode;
  bool shares_rows = mode == Groups::of_rows;
  WorkspaceLayout workspace;
  // A group may start anywhere, and TMA cannot along the contiguous mode.
  Operand a(shape_, gemm, gemm.m, gemm.a, *analysis.cast.parts[kA],
            shares_rows ? Order::k_major : Order::mn_major, 1, workspace);
  Operand b(shape_, gemm, gemm.n, gemm.b, *analysis.cast.parts[kB],
            shares_rows ? std::nullopt : std::optional(Order::mn_major), 1, workspace);
  auto tiled = [&](const Operand& operand, int rows, int sharers) {
    auto matrices = shares_rows ? operand.matrices() : as_steps(operand.matrices(), shape_.k);
    return sm90::TiledOperand(matrices, rows, shape_.k, sharers);
  };
  sm90::TiledOperand a_tiles = tiled(a, shape_.m, cluster.n),
                     b_tiles = tiled(b, shape_.n, cluster.m);

  int groups = gemm.batch[0];
  GroupedParams fixed{{{}, mode},
                      {store_params(shape_, gemm, analysis), mode, groups},
                      {{},
                       groups,
                       int(shares_rows ? gemm.m : gemm.k),
                       int(ceil_div(gemm.m, shape_.m * cluster.m)),
                       int(ceil_div(gemm.n, shape_.n * cluster.n)),
                       int(ceil_div(gemm.k, shape_.k)),
                       band},
                      cluster};
  TensorMapShape out_map =
      sm90::output_map(fixed.epilogue, {shares_rows ? 1 : groups, 1}, shape_.n);
  int64_t tiles = most_group_tiles(analysis, shape_.m * cluster.m, shape_.n * cluster.n);
  LaunchShape launch = launch_shape(shape_, device, cluster, tiles);

  auto enqueue = [=](const Pointers& pointers, const Call& call) {
    GroupedParams params = fixed;
    params.loader.a = a_tiles.params(a.enqueue(pointers.a, call));
    params.loader.b = b_tiles.params(b.enqueue(pointers.b, call));
    params.scheduler.groups = pointers.groups;
    params.epilogue.out = pointers.out;
    if (params.epilogue.by_tma()) params.epilogue.map = out_map.encode(pointers.out);
    entry_.launch(launch, &params, call);
  };
  return repeat_over_outer_modes(analysis, workspace.bytes(), enqueue);
}

}  // namespace cudakern::matmul
