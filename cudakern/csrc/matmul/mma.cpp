// The portable tensor-core variants' candidates, cost estimates and plans.
#include "matmul/mma.hpp"

#include "core/arguments.hpp"
#include "matmul/cost.hpp"
#include "sm80/cost.hpp"

namespace cudakern::matmul {
namespace {

constexpr int kMaxGroups = 4096;  // each block scans all the offsets

/// A problem as the kernel sees it.
struct TiledProblem {
  Analysis analysis;
  bool is_swapped;
  Gemm gemm;
  sm90::TileGrid grid;

  TiledProblem(const Shape& shape, const Problem& problem) : analysis(analyse(problem)) {
    check_problem(shape, analysis);
    Groups::Mode groups = analysis.groups.mode;
    if (groups && element_bytes(shape.arithmetic) != 2) throw Refusal("groups only 16-bit types");
    if (groups && analysis.gemm.batch[0] > kMaxGroups)
      throw Refusal("takes up to " + std::to_string(kMaxGroups) + " groups");

    // The epilogue stores along rows, so a column-major output is computed transposed.
    is_swapped = analysis.bound.form == Form::plain && !analysis.has(kBias) &&
                 analysis.gemm.out.row == 1 && analysis.gemm.out.column > 1;
    gemm = is_swapped ? analysis.gemm.swapped() : analysis.gemm;
    grid = {ceil_div(gemm.m, shape.m),
            ceil_div(gemm.n, analysis.has(kUp) ? shape.n / 2 : shape.n),
            ceil_div(gemm.k, shape.k),
            {gemm.batch[0], gemm.batch[1]}};
    if (groups == Groups::of_rows) {
      grid.rows = max_group_tiles(analysis, shape.m, shape.n) / grid.columns;
      grid.batch[0] = 1;
    }
    check_split(grid, {gemm, false, 1});
  }

  bool can_split() const { return !analysis.has(kUp) && !analysis.groups.mode; }

  /// The order that the kernel requires of A or of B, if any. A group may start at any element, and
  /// a 16-byte copy cannot.
  std::optional<Order> needed_order(bool is_b) const {
    if (analysis.groups.mode == Groups::of_depth) return Order::mn_major;
    bool needs_k_major = is_b ? analysis.has(kUp) : analysis.groups.mode == Groups::of_rows;
    if (needs_k_major || dtype_bytes(analysis.dtype(kA)) != 2) return Order::k_major;
    return {};
  }

  Operands operands(const Shape& shape, WorkspaceLayout& workspace) const {
    return {shape, analysis, is_swapped, needed_order(false), needed_order(true), 1, workspace};
  }

  bool has_aligned(Role role, const Strides& strides) const {
    Gemm view = gemm;
    view.out = strides;
    if (strides.row == 0) view.m = 1;  // one row for all
    return analysis.has(role) &&
           has_aligned_rows(view, analysis.alignment(role), analysis.dtype(role));
  }
};

Lines enqueue_operand(const Operand& operand, DType dtype, const void* address, const Call& call) {
  const sm90::TiledOperand::Matrices& of = operand.matrices();
  int64_t bytes = of.element_bytes;
  return {static_cast<const char*>(operand.enqueue(address, call)),
          of.pitch * bytes,
          {of.batch_strides[0] * bytes, of.batch_strides[1] * bytes},
          of.k_major,
          dtype};
}

}  // namespace

std::vector<Arguments> MmaKernel::candidates(const Problem& problem, const Device& device) const {
  TiledProblem tiled(shape_, problem);
  const sm90::TileGrid& grid = tiled.grid;
  int resident = tile_.resident(device);
  std::vector<Arguments> found;
  for (int split : tiled.can_split() ? splits_to_try(shape_, grid, resident) : std::set{1}) {
    auto offer = [&](int raster, int across, int along) {
      int band = square_band(resident, across, along);
      found.push_back({{"split", split}, {"raster", raster}, {"swizzle", band}});
    };
    offer(0, shape_.m, shape_.n);
    if (grid.rows * grid.columns > resident && grid.rows > 1 && grid.columns > 1)
      offer(1, shape_.n, shape_.m);
  }
  return found;
}

double MmaKernel::estimate(const Problem& problem, const Device& device,
                           const Arguments& arguments) const {
  TiledProblem tiled(shape_, problem);
  auto [batch, m, n, k] = Sizes::of(tiled.analysis, tiled.gemm);
  int split = ArgumentReader(arguments).take("split", 1, 1024);
  sm80::Work work{batch,
                  m,
                  n,
                  k,
                  split,
                  moved_bytes(tiled.analysis),
                  tile_.m,
                  tile_.n,
                  tile_.k,
                  tile_.stages,
                  tile_.shared_bytes};
  WorkspaceLayout workspace;
  return sm80::estimate(work, device) + pack_us(tiled.operands(shape_, workspace), device);
}

Launches MmaKernel::plan(const Problem& problem, const Device&, const Arguments& arguments) const {
  TiledProblem tiled(shape_, problem);
  const auto& [analysis, is_swapped, gemm, grid] = tiled;
  ArgumentReader reader(arguments);
  int split = reader.take("split", 1, 1024), raster = reader.take("raster", 0, 1);
  int band = reader.take("swizzle", 1, 1024);
  reader.finish();
  if (split > 1 && !tiled.can_split()) throw Refusal("splits no gated or grouped product");
  Reduce reduce{gemm, shape_.arithmetic == Arithmetic::i8, split};
  check_split(grid, reduce);

  WorkspaceLayout workspace;
  Operands operands = tiled.operands(shape_, workspace);

  MmaParams fixed{grid.order(split, band, raster == 1), gemm};
  fixed.has_aligned_out = split > 1 || tiled.has_aligned(kOut, gemm.out);
  fixed.has_aligned_residual = tiled.has_aligned(kResidual, analysis.fusion.residual_strides);
  int64_t partials = 0;
  if (split > 1) {  // the kernel stores raw partial sums, and the reduction applies the fusion
    partials = workspace.reserve(reduce.bytes());
    fixed.gemm.out = reduce.partial_strides(), fixed.split_stride = reduce.split_stride();
    fixed.fusion.out_dtype = reduce.is_integer ? DType::i32 : DType::f32;
  }
  LaunchShape launch{unsigned(fixed.order.items), shape_.threads};

  auto enqueue = [=, swaps = is_swapped, a_dtype = analysis.dtype(kA),
                  b_dtype = analysis.dtype(kB)](const Pointers& pointers, const Call& call) {
    MmaParams params = fixed;
    params.a = enqueue_operand(operands.a, a_dtype, swaps ? pointers.b : pointers.a, call);
    params.b = enqueue_operand(operands.b, b_dtype, swaps ? pointers.a : pointers.b, call);
    if (operands.up) params.up = enqueue_operand(*operands.up, b_dtype, pointers.up, call);
    params.groups = pointers.groups;
    params.out = split > 1 ? call.workspace + partials : pointers.out;
    if (split == 1) params.fusion = pointers.fusion;
    entry_.launch(launch, &params, call);
    if (split > 1) reduce.enqueue(params.out, pointers.fusion, pointers.out, call);
  };
  return repeat_over_outer_modes(analysis, workspace.bytes(), enqueue);
}

}  // namespace cudakern::matmul
