#include "matmul/wgmma.hpp"

#include <cmath>
#include <set>

#include "core/arguments.hpp"
#include "core/tensor_map.hpp"
#include "matmul/passes.hpp"
#include "sm90/tile_grid.hpp"
#include "sm90/tiled_operand.hpp"

namespace cudakern::matmul {
namespace {

using Shape = WgmmaKernel::Shape;

constexpr sm90::Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};
constexpr int kFewColumns = 32;      // a handful of stores from registers is quicker than TMA
constexpr int kShortestSplit = 256;  // of K; less does not pay for the partial sums

struct Choice {
  bool swap;
  sm90::Cluster cluster;
  int split, raster, swizzle;

  Arguments arguments() const {
    return {{"swap", swap},   {"cluster_m", cluster.m}, {"cluster_n", cluster.n},
            {"split", split}, {"raster", raster},       {"swizzle", swizzle}};
  }

  static Choice read(const Arguments& arguments) {
    ArgumentReader reader(arguments);
    Choice choice{reader.take("swap", 0, 1) == 1,
                  {reader.take("cluster_m", 1, 4), reader.take("cluster_n", 1, 4)},
                  reader.take("split", 1, 1024),
                  reader.take("raster", 0, 1),
                  reader.take("swizzle", 1, 1024)};
    reader.finish();
    return choice;
  }
};

void check_problem(const Shape& shape, const Analysis& analysis) {
  const Gemm& gemm = analysis.gemm;
  if (analysis.dtype != shape.dtype) {
    throw Refusal("takes " + dtype_name(shape.dtype) + ", not " + dtype_name(analysis.dtype));
  }
  if (analysis.out_dtype != shape.dtype && analysis.out_dtype != DType::f32) {
    throw Refusal("does not write " + dtype_name(analysis.out_dtype));
  }
  auto [least, most] = std::minmax({gemm.m, gemm.n, gemm.k, gemm.batch[0], gemm.batch[1]});
  if (least == 0) throw Refusal("needs every dimension to be at least 1");
  if (most > sm90::kLargestCount) throw Refusal("needs every dimension to be under 2^31 - 4096");
}

void check_cluster(sm90::Cluster cluster) {
  for (sm90::Cluster known : kClusters) {
    if (known.m == cluster.m && known.n == cluster.n) return;
  }
  throw Refusal("has no " + std::to_string(cluster.m) + " x " + std::to_string(cluster.n) +
                " cluster");
}

sm90::TileGrid tile_grid(const Shape& shape, const Gemm& gemm, sm90::Cluster cluster) {
  return {ceil_div(gemm.m, shape.m * cluster.m),
          ceil_div(gemm.n, shape.n * cluster.n),
          ceil_div(gemm.k, shape.k),
          {gemm.batch[0], gemm.batch[1]}};
}

/// A cluster stays within one GPC, and GPCs differ in size, so fours leave some SMs over.
int resident_clusters(const Device& device, sm90::Cluster cluster) {
  int usable = cluster.size() == 4 ? device.sm_count * 10 / 11 : device.sm_count;
  return std::max(1, usable / cluster.size());
}

/// No split, and the splits that fill half of the GPU, all of it, or clearly more in later waves.
std::set<int> splits_to_try(const Shape& shape, const sm90::TileGrid& grid, int resident) {
  int64_t tiles = grid.tiles(), most = grid.k_tiles * shape.k / kShortestSplit;
  auto fill = [&](int64_t split) {
    return double(tiles * split) / round_up(tiles * split, resident);
  };
  auto filling = [&](int64_t slots) {
    return int(std::max<int64_t>(1, std::min(slots / tiles, most)));
  };
  std::set<int> splits{1, filling(resident / 2), filling(resident)};
  for (int waves = 2; waves <= 4; ++waves) {
    int split = filling(waves * resident);
    if (fill(split) > 1.12 * fill(*splits.rbegin())) splits.insert(split);
  }
  return splits;
}

/// The band width, a power of two, at which the tiles in flight form the nearest to a square.
int square_band(int resident, int tile_across, int tile_along) {
  return 1 << std::max(0L, std::lround(std::log2(double(resident) * tile_along / tile_across) / 2));
}

/// How the kernel reads one operand: in place, or from a packed copy in the workspace.
struct Operand {
  sm90::TiledOperand tiles;
  std::optional<Pack> pack;
  int64_t offset;

  sm90::OperandParams enqueue(const void* address, const Call& call) const {
    if (!pack) return tiles.params(address);
    pack->enqueue(address, call.workspace + offset, call);
    return tiles.params(call.workspace + offset);
  }
};

Operand plan_operand(const Gemm& gemm, int64_t rows, Strides strides, int alignment,
                     const Shape& shape, int tile_rows, int sharers, WorkspaceLayout& workspace) {
  Order order = operand_order(rows, gemm.k, strides, alignment, shape.dtype);
  std::optional<Pack> pack;
  if (order == Order::strided) {
    strides = pack.emplace(rows, gemm.k, gemm.batch, strides).strides();
  }
  bool k_major = pack ? strides.column == 1 : order == Order::k_major;
  sm90::TiledOperand::Matrices source{rows,
                                      gemm.k,
                                      k_major,
                                      k_major ? strides.row : strides.column,
                                      {gemm.batch[0], gemm.batch[1]},
                                      {strides.batch[0], strides.batch[1]}};
  return {{source, tile_rows, shape.k, sharers}, pack, pack ? workspace.reserve(pack->bytes()) : 0};
}

sm90::Store store_for(const Gemm& gemm, const Analysis& analysis) {
  auto is_aligned = [&](const Gemm& view) {
    return has_aligned_rows(view, analysis.out_alignment, analysis.out_dtype);
  };
  if (analysis.out_dtype == DType::f32) {
    return is_aligned(gemm) ? sm90::Store::float_pairs : sm90::Store::float_scalar;
  }
  if (is_aligned(gemm)) return sm90::Store::tma_rows;
  bool by_columns = gemm.n > kFewColumns && is_aligned(gemm.swapped());
  return by_columns ? sm90::Store::tma_columns : sm90::Store::scalar;
}

/// A box is one warp's chunk of a tile.
TensorMapShape output_map(const Shape& shape, const Gemm& gemm, sm90::Store store) {
  TensorMapShape map{dtype_bytes(shape.dtype),
                     {gemm.n, gemm.m, gemm.batch[0], gemm.batch[1]},
                     {gemm.out.row, gemm.out.batch[0], gemm.out.batch[1]},
                     {sm90::chunk_width(shape.n), sm90::kWarpRows}};
  if (store == sm90::Store::tma_columns) {
    std::swap(map.extents[0], map.extents[1]);
    std::swap(map.box[0], map.box[1]);
    map.strides[0] = gemm.out.column;
  }
  return map;
}

/// All but the addresses.
sm90::EpilogueParams epilogue_for(const Gemm& gemm, const Analysis& analysis,
                                  const Reduce& reduce) {
  bool partial = reduce.splits > 1;
  Strides strides = partial ? reduce.partial_strides() : gemm.out;
  sm90::EpilogueParams params{};
  params.store = partial ? sm90::Store::float_pairs : store_for(gemm, analysis);
  params.m = gemm.m;
  params.n = partial ? reduce.pitch() : gemm.n;  // the reduction reads the padding too
  params.row_stride = strides.row;
  params.column_stride = strides.column;
  std::copy_n(strides.batch, 2, params.batch_strides);
  params.split_stride = partial ? reduce.split_stride() : 0;
  params.bias_stride = gemm.bias_stride;
  params.bias_by_row = gemm.bias_by_row;
  return params;
}

}  // namespace

std::vector<Arguments> WgmmaKernel::candidates(const Problem& problem, const Device& device) const {
  Analysis analysis = analyse(problem);
  check_problem(shape_, analysis);
  bool few_rows = shape_.n <= 64 && analysis.gemm.m <= 2 * shape_.n;
  auto tiles = [&](const Gemm& gemm) { return tile_grid(shape_, gemm, {1, 1}).tiles(); };
  bool fits_better_swapped = tiles(analysis.gemm.swapped()) < tiles(analysis.gemm);

  std::vector<Arguments> found;
  for (bool swap : {false, true}) {
    if (swap && !few_rows && !fits_better_swapped) continue;
    Gemm gemm = swap ? analysis.gemm.swapped() : analysis.gemm;
    for (sm90::Cluster cluster : kClusters) {
      bool fills = gemm.m > (cluster.m - 1) * shape_.m && gemm.n > (cluster.n - 1) * shape_.n;
      sm90::TileGrid grid = tile_grid(shape_, gemm, cluster);
      if (!fills || grid.tiles() > sm90::kLargestCount) continue;
      int resident = resident_clusters(device, cluster);
      // Over several waves, the SMs that fours leave idle cost more than the multicast saves.
      if (cluster.size() == 4 && grid.tiles() > resident) continue;
      int height = shape_.m * cluster.m, width = shape_.n * cluster.n;
      for (int split : splits_to_try(shape_, grid, resident)) {
        found.push_back(
            Choice{swap, cluster, split, 0, square_band(resident, height, width)}.arguments());
        if (grid.rows * grid.columns > resident && grid.rows > 1 && grid.columns > 1) {
          found.push_back(
              Choice{swap, cluster, split, 1, square_band(resident, width, height)}.arguments());
        }
      }
    }
  }
  if (found.empty()) throw Refusal("needs fewer than 2^31 - 4096 tiles");
  return found;
}

Launches WgmmaKernel::plan(const Problem& problem, const Device& device,
                           const Arguments& arguments) const {
  Analysis analysis = analyse(problem);
  check_problem(shape_, analysis);
  Choice choice = Choice::read(arguments);
  sm90::Cluster cluster = choice.cluster;
  check_cluster(cluster);
  Gemm gemm = choice.swap ? analysis.gemm.swapped() : analysis.gemm;
  if (choice.swap) std::swap(analysis.a_alignment, analysis.b_alignment);
  sm90::TileGrid grid = tile_grid(shape_, gemm, cluster);
  Reduce reduce{gemm, analysis.dtype, analysis.out_dtype, choice.split};
  if (choice.split > grid.k_tiles) {
    throw Refusal("cannot split K = " + std::to_string(gemm.k) + " in " +
                  std::to_string(choice.split));
  }
  if (grid.tiles() * choice.split > sm90::kLargestCount ||
      (choice.split > 1 && reduce.split_stride() > sm90::kLargestCount)) {
    throw Refusal("needs fewer than 2^31 - 4096 tiles and partial sums");
  }

  WorkspaceLayout workspace;
  Operand a = plan_operand(gemm, gemm.m, gemm.a, analysis.a_alignment, shape_, shape_.m, cluster.n,
                           workspace);
  Operand b = plan_operand(gemm, gemm.n, gemm.b, analysis.b_alignment, shape_, shape_.n, cluster.m,
                           workspace);
  int64_t partials = choice.split > 1 ? workspace.reserve(reduce.bytes()) : 0;
  WgmmaParams fixed{{},
                    epilogue_for(gemm, analysis, reduce),
                    grid.order(choice.split, choice.swizzle, choice.raster == 1),
                    cluster};
  TensorMapShape out_map = output_map(shape_, gemm, fixed.epilogue.store);
  unsigned clusters = std::min(fixed.scheduler.items, resident_clusters(device, cluster));
  LaunchShape launch{clusters * cluster.size(), shape_.threads, unsigned(cluster.size()), true};

  auto enqueue = [=](const Pointers& pointers, const Call& call) {
    WgmmaParams params = fixed;
    params.loader.a = a.enqueue(choice.swap ? pointers.b : pointers.a, call);
    params.loader.b = b.enqueue(choice.swap ? pointers.a : pointers.b, call);
    if (analysis.is_last_use) params.loader.a.policy = params.loader.b.policy = sm90::kEvictFirst;
    params.epilogue.out = choice.split > 1 ? call.workspace + partials : pointers.out;
    params.epilogue.bias = choice.split > 1 ? nullptr : pointers.bias;
    if (params.epilogue.by_tma()) params.epilogue.map = out_map.encode(pointers.out);
    entry_.launch(launch, &params, call);
    if (choice.split > 1) reduce.enqueue(params.epilogue.out, pointers.bias, pointers.out, call);
  };
  return repeat_over_outer_modes(analysis, workspace.bytes(), enqueue);
}

}  // namespace cudakern::matmul
