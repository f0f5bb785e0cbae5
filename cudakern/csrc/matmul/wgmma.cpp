// The Hopper variants' candidates, cost counts and plans.
#include "matmul/wgmma.hpp"

#include "core/arguments.hpp"
#include "core/splits.hpp"
#include "matmul/cost.hpp"

namespace cudakern::matmul {
namespace {

/// A variant that rounds takes the float32 operand as its A, and so has no argument `swap`.
bool is_b_rounded(const Analysis& analysis) { return analysis.dtype(kB) == DType::f32; }

struct Choice {
  bool swap;
  sm90::Cluster cluster;
  int split, raster, swizzle;
  bool transpose, split_terms, narrow;

  Arguments arguments(const Shape& shape) const {
    Arguments all{{"swap", swap},   {"cluster_m", cluster.m}, {"cluster_n", cluster.n},
                  {"split", split}, {"raster", raster},       {"swizzle", swizzle}};
    if (cluster.k > 1) all["cluster_k"] = cluster.k;
    if (transpose) all["transpose"] = 1;
    if (split_terms) all["split_terms"] = 1;
    if (narrow) all["narrow"] = 1;
    if (shape.rounds_a) all.erase("swap");
    return all;
  }

  static Choice read(const Arguments& arguments, const Shape& shape, const Analysis& analysis) {
    ArgumentReader reader(arguments);
    Choice choice{shape.rounds_a ? is_b_rounded(analysis) : reader.take("swap", 0, 1) == 1,
                  {reader.take("cluster_m", 1, 4), reader.take("cluster_n", 1, 4),
                   reader.take("cluster_k", 1, sm90::kMaxLayers)},
                  reader.take("split", 1, 1024),
                  reader.take("raster", 0, 1),
                  reader.take("swizzle", 1, 1024),
                  reader.take("transpose", 0, 1) == 1,
                  reader.take("split_terms", 0, 1) == 1,
                  reader.take("narrow", 0, 1) == 1};
    reader.finish();
    return choice;
  }

  /// The terms of each value of B that the kernel loads.
  int loaded_terms(const Shape& shape) const { return split_terms ? 1 : terms(shape.arithmetic); }
};

Analysis accept(const Shape& shape, const Problem& problem) {
  Analysis analysis = analyse(problem);
  check_problem(shape, analysis);
  if (analysis.groups.mode) throw Refusal("takes no grouped products");
  if (shape.rounds_a && (analysis.dtype(kA) == analysis.dtype(kB) || analysis.has(kUp))) {
    throw Refusal("is for a float32 weight under autocast, with no gate");
  }
  if (analysis.has(kUp) && !can_gate(shape.arithmetic, shape.n)) {
    throw Refusal("cannot gate, since its tile's columns are no multiple of 64");
  }
  return analysis;
}

sm90::TileGrid tile_grid(const Shape& shape, int columns, const Gemm& gemm, sm90::Cluster cluster) {
  return {ceil_div(gemm.m, shape.m * cluster.m),
          ceil_div(gemm.n, columns * cluster.n),
          ceil_div(gemm.k, shape.k),
          {gemm.batch[0], gemm.batch[1]},
          cluster.k};
}

/// TMA must clip the stores, by a map of its own, and B must be K-major.
bool may_narrow(const Shape& shape, const Analysis& analysis, const Gemm& gemm,
                const Choice& choice) {
  return !shape.rounds_a && !analysis.has(kUp) && !analysis.has(kAux) && choice.split == 1 &&
         gemm.batch[1] == 1 && store_params(shape, gemm, analysis).by_tma() &&
         analysis.order(choice.swap ? kA : kB) == Order::k_major;
}

/// The output's columns that a tile covers. `gemm` is as the kernel sees it.
int tile_columns(const Shape& shape, const Analysis& analysis, const Gemm& gemm,
                 const Choice& choice, const Device& device) {
  if (analysis.has(kUp)) return shape.n / 2;
  if (!choice.narrow || !may_narrow(shape, analysis, gemm, choice)) return shape.n;
  auto busiest = [&](int columns) {
    constexpr int kFixedColumns = 48;  // a tile's A and its setup cost about as much as these
    int64_t tiles = tile_grid(shape, columns, gemm, choice.cluster).tiles();
    return ceil_div(tiles, resident_clusters(device, choice.cluster)) * (columns + kFixedColumns);
  };
  int best = shape.n, fewest = fewest_columns(shape.arithmetic, shape.m, shape.n);
  for (int columns = shape.n - kColumnStep; columns >= fewest; columns -= kColumnStep) {
    if (busiest(columns) < busiest(best)) best = columns;
  }
  return best;
}

/// See EpilogueParams::narrow_tiles.
TensorMapShape narrow_map(EpilogueParams out, int64_t batch, int variant_columns) {
  out.n = out.tile_columns, out.batch_strides[1] = out.tile_columns * out.column_stride;
  return sm90::output_map(out, {batch, out.narrow_tiles}, variant_columns);
}

/// Points the kernel's output at the reduction's input. The padding is written too, since the
/// reduction reads it.
void store_partial_sums(const Reduce& reduce, sm90::EpilogueParams& params) {
  Strides strides = reduce.partial_strides();
  params.store = sm90::Store::float_pairs;
  params.n = reduce.pitch();
  params.row_stride = strides.row, params.column_stride = strides.column;
  std::copy_n(strides.batch, 2, params.batch_strides);
  params.split_stride = reduce.split_stride();
}

/// `gemm` and `residual` are as the kernel sees them, swapped or not.
uint32_t fusion_flags(const Analysis& analysis, Gemm gemm, const Strides& residual) {
  uint32_t flags = analysis.has(kScaleA) * kHasScales |
                   (analysis.has(kBias) || analysis.has(kUpBias)) * kHasBias |
                   bool(analysis.fusion.activation.kind) * kHasActivation |
                   analysis.has(kUp) * kHasGate | analysis.has(kAux) * kHasAux;
  if (!analysis.has(kResidual)) return flags;
  gemm.out = residual;
  if (residual.row == 0) gemm.m = 1;  // one row for all
  bool is_aligned = residual.column == 1 && has_aligned_rows(gemm, analysis.alignment(kResidual),
                                                             analysis.dtype(kResidual));
  return flags | (is_aligned ? kHasAlignedResidual : kHasOtherResidual);
}

bool is_mn_major(const Analysis& analysis, Role role) {
  return analysis.order(role) == Order::mn_major;
}

/// If B must be packed anyway, the pack splits it.
bool may_split_terms(const Shape& shape, const Analysis& analysis, bool swap) {
  return terms(shape.arithmetic) > 1 && analysis.order(swap ? kA : kB) == Order::k_major &&
         (!analysis.has(kUp) || analysis.order(kUp) == Order::k_major);
}

/// If only one operand lacks a contiguous K, it goes through the registers as A.
bool may_transpose(const Shape& shape, const Analysis& analysis) {
  return can_transpose(shape.arithmetic, shape.n) && !analysis.has(kUp) &&
         is_mn_major(analysis, kA) && is_mn_major(analysis, kB);
}

/// Whether to offer candidates with A and B swapped too.
bool may_gain_by_swapping(const Shape& shape, const Analysis& analysis) {
  const Gemm& gemm = analysis.gemm;
  if (analysis.has(kUp)) return false;
  bool has_contiguous_columns = gemm.out.row == 1 && gemm.out.column > 1;
  if (has_contiguous_columns || (shape.n <= 64 && gemm.m <= 2 * shape.n)) return true;
  // Rows that TMA cannot write are stored one by one, which is slow across the tile.
  if (store_params(shape, gemm.swapped(), analysis).store == sm90::Store::scalar &&
      gemm.out.column == 1)
    return false;
  auto tiles = [&](const Gemm& view) { return tile_grid(shape, shape.n, view, {1, 1}).tiles(); };
  bool packs_less = shape.arithmetic == Arithmetic::tf32x3
                        ? gemm.m < gemm.n
                        : shape.arithmetic == Arithmetic::tf32 && is_mn_major(analysis, kB);
  // With few rows in 16 bits, either way may win with as many tiles, and most of all if narrowed.
  bool takes_ties =
      element_bytes(shape.arithmetic) == 2 && gemm.m < std::min<int64_t>(gemm.n, 16 * shape.n);
  return packs_less || tiles(gemm.swapped()) < tiles(gemm) + takes_ties;
}

/// A cluster with layers computes one tile, so it overlaps no epilogue, and is for a single wave.
bool may_gain_by_layers(const Shape& shape, const sm90::TileGrid& grid, int split, int resident) {
  int64_t k_bytes = grid.k_tiles * shape.k * element_bytes(shape.arithmetic);
  return has_layers(shape.arithmetic) && k_bytes >= grid.layers * kShortestSplit &&
         grid.tiles() * split <= resident;
}

/// With programmatic dependent launch, blocks crowd onto the SMs that become free first, and then
/// share those GPCs' bandwidth. A long kernel that uses only part of the GPU loses more by that
/// than it gains by starting early.
bool may_start_early(const Shape& shape, const Device& device, unsigned blocks, int64_t k_tiles) {
  int64_t stage_bytes = int64_t{shape.m + shape.n} * shape.k * element_bytes(shape.arithmetic);
  return 4 * int(blocks) > 3 * device.sm_count || k_tiles * stage_bytes < (4 << 20);
}

/// Only 16-bit wgmma reads either order. An fp32 A can reach it through the registers.
Operands operands_of(const Shape& shape, const Analysis& analysis, const Choice& choice,
                     WorkspaceLayout& workspace) {
  int bytes = element_bytes(shape.arithmetic);
  std::optional<Order> a_order, b_order;
  if (bytes == 1) a_order = Order::k_major;
  if (analysis.has(kUp) || (bytes != 2 && !choice.transpose)) b_order = Order::k_major;
  return {shape, analysis, choice.swap, a_order, b_order, choice.loaded_terms(shape), workspace};
}

/// A tensor, and the boxes in which the kernel reads it.
struct Tiles {
  Operand operand;
  sm90::TiledOperand boxes;

  sm90::OperandParams enqueue(const void* address, const Call& call) const {
    return boxes.params(operand.enqueue(address, call));
  }
};

}  // namespace

std::vector<Arguments> WgmmaKernel::candidates(const Problem& problem, const Device& device) const {
  Analysis analysis = accept(shape_, problem);
  bool is_gated = analysis.has(kUp);
  int columns = is_gated ? shape_.n / 2 : shape_.n;

  std::vector<Arguments> found;
  auto offer = [&, transposes = may_transpose(shape_, analysis)](const Gemm& gemm, Choice choice) {
    Arguments plain = choice.arguments(shape_);
    choice.narrow = true;
    choice.narrow = tile_columns(shape_, analysis, gemm, choice, device) < columns;
    choice.transpose = transposes;
    choice.split_terms = may_split_terms(shape_, analysis, choice.swap);
    // A narrowed launch has no more waves, so it replaces the plain one.
    if (!choice.narrow) found.push_back(plain);
    if (choice.narrow || transposes || choice.split_terms)
      found.push_back(choice.arguments(shape_));
  };
  for (bool swap : {false, true}) {
    bool is_offered = shape_.rounds_a ? swap == is_b_rounded(analysis)
                                      : !swap || may_gain_by_swapping(shape_, analysis);
    if (!is_offered) continue;
    Gemm gemm = swap ? analysis.gemm.swapped() : analysis.gemm;
    for (sm90::Cluster cluster : kClusters) {
      bool fills = gemm.m > (cluster.m - 1) * shape_.m && gemm.n > (cluster.n - 1) * columns;
      sm90::TileGrid grid = tile_grid(shape_, columns, gemm, cluster);
      if (!fills || grid.tiles() > sm90::kMaxCount) continue;
      int resident = resident_clusters(device, cluster);
      // Over several waves, the SMs that clusters of four leave idle cost more than multicast
      // saves.
      if (cluster.size() == 4 && grid.tiles() > resident) continue;
      int height = shape_.m * cluster.m, width = shape_.n * cluster.n;
      for (int split : is_gated ? std::set{1} : splits_to_try(shape_, grid, resident)) {
        if (cluster.k > 1 && !may_gain_by_layers(shape_, grid, split, resident)) continue;
        offer(gemm, {swap, cluster, split, 0, square_band(resident, height, width)});
        if (grid.rows * grid.columns > resident && grid.rows > 1 && grid.columns > 1) {
          offer(gemm, {swap, cluster, split, 1, square_band(resident, width, height)});
        }
      }
    }
  }
  if (found.empty()) throw Refusal("needs fewer than 2^31 - 4096 tiles");
  return found;
}

sm90::Counts WgmmaKernel::counts(const Problem& problem, const Device& device,
                                 const Arguments& arguments) const {
  Analysis analysis = accept(shape_, problem);
  Choice choice = Choice::read(arguments, shape_, analysis);
  Gemm gemm = choice.swap ? analysis.gemm.swapped() : analysis.gemm;
  int columns = tile_columns(shape_, analysis, gemm, choice, device);
  int64_t tiles = tile_grid(shape_, columns, gemm, choice.cluster).tiles();
  WorkspaceLayout workspace;
  double packing = pack_us(operands_of(shape_, analysis, choice, workspace), device);
  return count(shape_, analysis,
               {gemm, choice.cluster, tiles * choice.split, packing, choice.split, choice.transpose,
                choice.split_terms, analysis.has(kUp) ? 0 : shape_.n - columns},
               device);
}

Launches WgmmaKernel::plan(const Problem& problem, const Device& device,
                           const Arguments& arguments) const {
  Analysis analysis = accept(shape_, problem);
  Choice choice = Choice::read(arguments, shape_, analysis);
  sm90::Cluster cluster = choice.cluster;
  check_cluster(cluster);
  if (cluster.k > 1 && !has_layers(shape_.arithmetic))
    throw Refusal("takes cluster_k only in 16 bits");
  bool is_gated = analysis.has(kUp), is_split = choice.split > 1;
  if (is_gated && (choice.swap || is_split))
    throw Refusal("neither swaps nor splits a gated product");
  if (choice.transpose && !may_transpose(shape_, analysis)) {
    throw Refusal(
        "transposes only in TF32, by 128 columns, with no gate, and if neither aligned operand has "
        "a contiguous K");
  }
  if (choice.split_terms && !may_split_terms(shape_, analysis, choice.swap))
    throw Refusal("splits terms only in exact fp32, and if B is aligned with a contiguous K");
  Gemm gemm = choice.swap ? analysis.gemm.swapped() : analysis.gemm;
  int columns = tile_columns(shape_, analysis, gemm, choice, device);
  sm90::TileGrid grid = tile_grid(shape_, columns, gemm, cluster);
  Reduce reduce{gemm, shape_.arithmetic == Arithmetic::i8, choice.split};
  check_split(grid, reduce);

  WorkspaceLayout workspace;
  Operands operands = operands_of(shape_, analysis, choice, workspace);
  auto b_tiles = [&](const Operand& operand) {
    return Tiles{operand,
                 {operand.matrices(), columns, shape_.k * choice.loaded_terms(shape_), cluster.m}};
  };
  Tiles a{operands.a, {operands.a.matrices(), shape_.m, shape_.k, cluster.n}};
  Tiles b = b_tiles(operands.b);
  std::optional<Tiles> up;
  if (is_gated) up = b_tiles(*operands.up);
  Role first = choice.swap ? kB : kA, second = choice.swap ? kA : kB;
  int64_t partials = is_split ? workspace.reserve(reduce.bytes()) : 0;

  WgmmaParams fixed{{{},
                     columns,
                     is_gated,
                     analysis.dtype(first) == DType::e5m2,
                     analysis.dtype(second) == DType::e5m2,
                     choice.split_terms},
                    {store_params(shape_, gemm, analysis)},
                    grid.order(choice.split, choice.swizzle, choice.raster == 1),
                    cluster};
  auto oriented = [swap = choice.swap](const Fusion& fusion) {
    return swap ? fusion.swapped() : fusion;
  };
  if (is_split) {
    store_partial_sums(reduce, fixed.epilogue);
  } else {
    fixed.epilogue.flags = fusion_flags(analysis, gemm, oriented(analysis.fusion).residual_strides);
  }
  fixed.epilogue.raw = {
      {nullptr, gemm.a}, {nullptr, gemm.b}, {nullptr, analysis.up}, int(gemm.n), int(gemm.k)};
  int stored_columns = is_gated ? columns : shape_.n;  // before TMA clips them
  fixed.epilogue.tile_columns = columns;
  fixed.epilogue.narrow_tiles = columns < stored_columns ? (gemm.n - 1) / columns : 0;
  TensorMapShape out_map = sm90::output_map(fixed.epilogue, gemm.batch, stored_columns);
  TensorMapShape inner_map = narrow_map(fixed.epilogue, gemm.batch[0], stored_columns);
  LaunchShape launch = launch_shape(shape_, device, cluster, fixed.scheduler.items);
  launch.overlaps_previous =
      may_start_early(shape_, device, launch.blocks, fixed.scheduler.k_tiles_per_split);

  auto enqueue = [=, is_last_use = analysis.is_last_use](const Pointers& pointers,
                                                         const Call& call) {
    WgmmaParams params = fixed;
    LoaderParams& loader = params.loader;
    EpilogueParams& epilogue = params.epilogue;
    RawProduct& raw = epilogue.raw;
    raw.a.data = static_cast<const float*>(choice.swap ? pointers.b : pointers.a);
    raw.b.data = static_cast<const float*>(choice.swap ? pointers.a : pointers.b);
    raw.up.data = static_cast<const float*>(pointers.up);
    loader.a = a.enqueue(raw.a.data, call);
    loader.b = b.enqueue(raw.b.data, call);
    if (up) {
      sm90::OperandParams boxes = up->enqueue(pointers.up, call);
      loader.up_whole = boxes.whole, loader.up_last = boxes.last;
    }
    if (is_last_use) loader.a.policy = loader.b.policy = sm90::kEvictFirst;
    Fusion fusion = oriented(pointers.fusion);
    epilogue.out = is_split ? call.workspace + partials : pointers.out;
    epilogue.fusion = fusion;
    if (epilogue.by_tma()) {
      epilogue.map = out_map.encode(pointers.out);
      if (epilogue.narrow_tiles) epilogue.narrow_map = inner_map.encode(pointers.out);
      for (int i = 0; i < 2 && fusion.aux[i]; ++i)
        epilogue.aux_maps[i] = out_map.encode(fusion.aux[i]);
    }
    entry_.launch(launch, &params, call);
    if (is_split) reduce.enqueue(epilogue.out, fusion, pointers.out, call);
  };
  return repeat_over_outer_modes(analysis, workspace.bytes(), enqueue);
}

}  // namespace cudakern::matmul
