// The checks, tile counts and operand packing that the tensor-core variants share.
#include "matmul/tiles.hpp"

#include <cmath>

#include "core/splits.hpp"
#include "sm90/occupancy.hpp"

namespace cudakern::matmul {
namespace {

/// Over a shorter K, fp32 on the CUDA cores rounds so little that tf32x3 would have twice its
/// error. Those errors are all towards zero, so in a gated product or a chain they add up.
int min_tf32x3_k(const Analysis& analysis) {
  return analysis.has(kUp) || analysis.is_chained ? 128 : 64;
}

void check_arithmetic(Arithmetic arithmetic, const Analysis& analysis) {
  DType dtype = analysis.bound.input_dtype();
  auto takes = [&](bool matches, const std::string& name) {
    if (!matches) throw Refusal("takes " + name + ", not " + dtype_name(dtype));
  };
  switch (arithmetic) {
    case Arithmetic::bf16:
      return takes(dtype == DType::bf16, "bfloat16");
    case Arithmetic::f16:
      return takes(dtype == DType::f16, "float16");
    case Arithmetic::i8:
      return takes(dtype == DType::i8, "int8");
    case Arithmetic::fp8:
      return takes(is_fp8(dtype), "fp8");
    case Arithmetic::fp8fast:
      takes(is_fp8(dtype), "fp8");
      if (!analysis.is_fast) throw Refusal("needs fast accumulation to be allowed");
      return;
    case Arithmetic::tf32:
      takes(dtype == DType::f32, "float32");
      if (!analysis.allows_tf32) throw Refusal("needs TF32 to be allowed");
      return;
    case Arithmetic::tf32x3:
      takes(dtype == DType::f32, "float32");
      if (analysis.allows_tf32) throw Refusal("is for when TF32 is not allowed");
      if (analysis.gemm.k < min_tf32x3_k(analysis))
        throw Refusal("needs K to be at least " + std::to_string(min_tf32x3_k(analysis)));
  }
}

sm90::Store store_for(const Shape& shape, const Gemm& gemm, const Analysis& analysis) {
  auto is_aligned = [&](const Gemm& view) {
    return has_aligned_rows(view, analysis.alignment(kOut), analysis.dtype(kOut));
  };
  if (dtype_bytes(analysis.dtype(kOut)) == 4) {
    return is_aligned(gemm) ? sm90::Store::float_pairs : sm90::Store::float_scalar;
  }
  if (is_aligned(gemm)) return sm90::Store::tma_rows;
  bool may_transpose = shape.n > sm90::kNarrowTile && !analysis.groups.mode;
  return may_transpose && is_aligned(gemm.swapped()) ? sm90::Store::tma_columns
                                                     : sm90::Store::scalar;
}

}  // namespace

void check_problem(const Shape& shape, const Analysis& analysis) {
  const Gemm& gemm = analysis.gemm;
  check_arithmetic(shape.arithmetic, analysis);
  if (!analysis.has_supported_out_dtype())
    throw Refusal("does not write " + dtype_name(analysis.dtype(kOut)));
  auto [least, most] =
      std::minmax({gemm.m, gemm.n, gemm.k * terms(shape.arithmetic), gemm.batch[0], gemm.batch[1]});
  if (least == 0) throw Refusal("needs every dimension to be at least 1");
  if (most > sm90::kMaxCount) throw Refusal("needs every dimension to be under 2^31 - 4096");
}

void check_cluster(sm90::Cluster cluster) {
  for (sm90::Cluster known : kClusters) {
    if (known.m == cluster.m && known.n == cluster.n && known.k == cluster.k) return;
  }
  throw Refusal("has no " + std::to_string(cluster.m) + " x " + std::to_string(cluster.n) +
                (cluster.k > 1 ? " x " + std::to_string(cluster.k) : "") + " cluster");
}

int resident_clusters(const Device& device, sm90::Cluster cluster) {
  return sm90::resident_clusters(device, cluster.size());
}

LaunchShape launch_shape(const Shape& shape, const Device& device, sm90::Cluster cluster,
                         int64_t items) {
  // A cluster with layers computes one tile.
  unsigned clusters =
      cluster.k > 1 ? items : std::min<int64_t>(items, resident_clusters(device, cluster));
  return {clusters * cluster.size(), shape.threads, unsigned(cluster.size()), true};
}

int square_band(int resident, int tile_across, int tile_along) {
  return 1 << std::max(0L, std::lround(std::log2(double(resident) * tile_along / tile_across) / 2));
}

std::set<int> splits_to_try(const Shape& shape, const sm90::TileGrid& grid, int resident) {
  int64_t most =
      grid.k_tiles * shape.k * element_bytes(shape.arithmetic) / kShortestSplit / grid.layers;
  std::set<int> splits = filling_splits(grid.tiles(), most, resident);
  splits.insert(1);
  return splits;
}

void check_split(const sm90::TileGrid& grid, const Reduce& reduce) {
  int pieces = reduce.splits * grid.layers;
  if (pieces > grid.k_tiles) {
    throw Refusal("cannot split K = " + std::to_string(reduce.gemm.k) + " in " +
                  std::to_string(pieces));
  }
  // With layers, each piece of a tile has a block or two of its own.
  if (grid.tiles() * pieces > sm90::kMaxCount / std::min(grid.layers, 2) ||
      (reduce.splits > 1 && reduce.split_stride() > sm90::kMaxCount)) {
    throw Refusal("needs fewer than 2^31 - 4096 tiles and partial sums");
  }
}

int64_t max_group_tiles(const Analysis& analysis, int tile_rows, int tile_columns) {
  const Gemm& gemm = analysis.gemm;
  int64_t rows = ceil_div(gemm.m, tile_rows), groups = gemm.batch[0];
  rows = analysis.groups.mode == Groups::of_rows ? rows + std::min(groups, gemm.m) : rows * groups;
  int64_t columns = ceil_div(gemm.n, tile_columns);
  if (rows > sm90::kMaxCount / columns) throw Refusal("needs fewer than 2^31 - 4096 tiles");
  return rows * columns;
}

Operand::Operand(const Shape& shape, const Analysis& analysis, Role role,
                 std::optional<Order> needed, int term_count, WorkspaceLayout& workspace) {
  const Gemm& gemm = analysis.gemm;
  int64_t rows = role == kA ? gemm.m : gemm.n;
  Strides strides = role == kA ? gemm.a : role == kB ? gemm.b : analysis.up;
  int bytes = dtype_bytes(analysis.dtype(role));
  Order order = analysis.order(role);
  if (order == Order::strided || order != needed.value_or(order) || term_count > 1) {
    bool follows_k = rows == 1 || (gemm.k > 1 && strides.column <= strides.row);
    order = needed.value_or(follows_k ? Order::k_major : Order::mn_major);
    pack_.emplace(rows, gemm.k, gemm.batch, strides, bytes, order == Order::k_major, term_count);
    strides = pack_->strides();
    offset_ = workspace.reserve(pack_->bytes());
  }
  bool k_major = order == Order::k_major;
  matrices_ = {rows,
               term_count > 1 ? strides.row : gemm.k,
               k_major,
               k_major ? strides.row : strides.column,
               {gemm.batch[0], gemm.batch[1]},
               {strides.batch[0], strides.batch[1]},
               bytes,
               shape.arithmetic == Arithmetic::tf32};
}

const void* Operand::enqueue(const void* address, const Call& call) const {
  if (!pack_) return address;
  pack_->enqueue(address, call.workspace + offset_, call);
  return call.workspace + offset_;
}

Operands::Operands(const Shape& shape, const Analysis& analysis, bool is_swapped,
                   std::optional<Order> a_order, std::optional<Order> b_order, int b_terms,
                   WorkspaceLayout& workspace)
    : a(shape, analysis, is_swapped ? kB : kA, a_order, 1, workspace),
      b(shape, analysis, is_swapped ? kA : kB, b_order, b_terms, workspace) {
  if (analysis.has(kUp)) up.emplace(shape, analysis, kUp, b_order, b_terms, workspace);
}

sm90::EpilogueParams store_params(const Shape& shape, const Gemm& gemm, const Analysis& analysis) {
  sm90::EpilogueParams params{};
  params.store = store_for(shape, gemm, analysis);
  params.m = gemm.m, params.n = gemm.n;
  params.row_stride = gemm.out.row, params.column_stride = gemm.out.column;
  std::copy_n(gemm.out.batch, 2, params.batch_strides);
  return params;
}

}  // namespace cudakern::matmul
