// Reduces a matmul problem to a batched GEMM, and finds each call's addresses.
#include "matmul/gemm.hpp"

#include <algorithm>

#include "core/tensor_map.hpp"

namespace cudakern::matmul {
namespace {

/// A tensor's modes, last first. Modes that it lacks have extent 1, as in broadcasting.
class Modes {
 public:
  explicit Modes(const Tensor& tensor) {
    for (int dim = tensor.rank() - 1; dim >= 0; --dim) {
      modes_.push_back({tensor.shape[dim], tensor.shape[dim] == 1 ? 0 : tensor.strides[dim]});
    }
  }
  void insert_unit(int at) {
    require(at <= size(), "out has too few dimensions");
    modes_.insert(modes_.begin() + at, {1, 0});
  }
  int size() const { return static_cast<int>(modes_.size()); }
  int64_t extent(int i) const { return i < size() ? modes_[i].first : 1; }
  int64_t stride(int i) const { return i < size() ? modes_[i].second : 0; }

 private:
  std::vector<std::pair<int64_t, int64_t>> modes_;
};

/// Merges into `inner` each mode that continues it in all the tensors.
void merge_into(Mode& inner, std::vector<Mode>& modes) {
  auto continues = [&](const Mode& mode) {
    return mode.a == inner.a * inner.extent && mode.b == inner.b * inner.extent &&
           mode.out == inner.out * inner.extent && mode.residual == inner.residual * inner.extent;
  };
  for (auto next = std::find_if(modes.begin(), modes.end(), continues); next != modes.end();
       next = std::find_if(modes.begin(), modes.end(), continues)) {
    inner.extent *= next->extent;
    modes.erase(next);
  }
}

/// Merges what can be merged, and puts the longest mode first.
std::vector<Mode> coalesce(std::vector<Mode> modes) {
  std::stable_sort(modes.begin(), modes.end(), [](Mode x, Mode y) { return x.out > y.out; });
  std::vector<Mode> merged;
  while (!modes.empty()) {
    merged.push_back(modes.back());
    modes.pop_back();
    merge_into(merged.back(), modes);
  }
  std::stable_sort(merged.begin(), merged.end(),
                   [](Mode x, Mode y) { return x.extent > y.extent; });
  return merged;
}

/// A batch mode along which B is broadcast can serve as the rows of A. The longest such mode makes
/// the fullest tiles.
void lengthen_rows(Mode& rows, std::vector<Mode>& batch) {
  for (Mode& mode : batch) {
    bool rows_are_contiguous = rows.a == 1;     // then TMA depends on them
    bool is_rows = mode.b == 0 && mode.a != 0;  // TMA cannot repeat one row
    if (is_rows && mode.extent > rows.extent && !rows_are_contiguous) std::swap(mode, rows);
  }
  auto is_unit = [](const Mode& mode) { return mode.extent == 1; };
  batch.erase(std::remove_if(batch.begin(), batch.end(), is_unit), batch.end());
}

bool is_tma_stride(int64_t stride, DType dtype) {
  int64_t bytes = stride * dtype_bytes(dtype);
  return bytes % kTmaAlignment == 0 && bytes < kTmaStrideLimit;
}

/// Whether TMA can address (rows, columns, batch) with the columns contiguous.
bool is_tma_matrix(int64_t rows, int64_t columns, const Strides& strides, int alignment,
                   DType dtype) {
  return alignment >= kTmaAlignment && (columns == 1 || strides.column == 1) &&
         (rows == 1 || (strides.row > 0 && is_tma_stride(strides.row, dtype))) &&
         is_tma_stride(strides.batch[0], dtype) && is_tma_stride(strides.batch[1], dtype);
}

/// Fills in the Gemm, the residual's strides and the outer modes, by torch.matmul's rules.
void analyse_product(Analysis& analysis) {
  auto& views = analysis.bound.views;
  const Tensor &a = *views[kA], &b = *views[kB], &out = *views[kOut];
  require(a.rank() >= 1 && b.rank() >= 1, "a and b need at least one dimension");
  require(!views[kResidual] || views[kResidual]->shape == out.shape,
          "the residual must have out's shape");

  Modes in_a(a), in_b(b), in_out(out);  // (K, M, ...), (N, K, ...), (N, M, ...)
  Modes in_residual(views[kResidual] ? *views[kResidual] : out);
  if (b.rank() == 1) in_b.insert_unit(0), in_out.insert_unit(0), in_residual.insert_unit(0);
  if (a.rank() == 1) in_a.insert_unit(1), in_out.insert_unit(1), in_residual.insert_unit(1);
  int64_t n = in_b.extent(0), k = in_a.extent(0);
  require(in_b.extent(1) == k, "a and b differ in K");
  require(in_out.size() == std::max(in_a.size(), in_b.size()) && in_out.extent(0) == n &&
              in_out.extent(1) == in_a.extent(1),
          "out has the wrong shape");

  std::vector<Mode> batch;
  for (int i = 2; i < in_out.size(); ++i) {
    int64_t extent = in_a.extent(i) == 1 ? in_b.extent(i) : in_a.extent(i);
    require(in_out.extent(i) == extent && (in_b.extent(i) == 1 || in_b.extent(i) == extent),
            "the batch dimensions do not broadcast to those of out");
    if (extent == 1) continue;
    batch.push_back(
        {extent, in_a.stride(i), in_b.stride(i), in_out.stride(i), in_residual.stride(i)});
  }
  Mode rows{in_a.extent(1), in_a.stride(1), 0, in_out.stride(1), in_residual.stride(1)};
  if (rows.extent > 1) merge_into(rows, batch);
  batch = coalesce(std::move(batch));
  lengthen_rows(rows, batch);
  if (batch.size() < 2) batch.resize(2, Mode{1});

  analysis.gemm = {rows.extent,
                   n,
                   k,
                   {batch[0].extent, batch[1].extent},
                   {rows.a, in_a.stride(0), {batch[0].a, batch[1].a}},
                   {in_b.stride(0), in_b.stride(1), {batch[0].b, batch[1].b}},
                   {rows.out, in_out.stride(0), {batch[0].out, batch[1].out}}};
  analysis.fusion.residual_strides = {
      rows.residual, in_residual.stride(0), {batch[0].residual, batch[1].residual}};
  analysis.outer = {batch.begin() + 2, batch.end()};
  for (const Mode& mode : analysis.outer) {
    for (auto [role, stride] :
         {std::pair{kA, mode.a}, {kB, mode.b}, {kOut, mode.out}, {kResidual, mode.residual}}) {
      if (auto& view = views[role])
        view->alignment = alignment_after(view->alignment, stride * dtype_bytes(view->dtype));
    }
  }
}

void analyse_groups(Analysis& analysis) {
  const auto& views = analysis.bound.views;
  bool of_rows = analysis.bound.form == Form::grouped;
  require(views[kA]->rank() == 2 && views[kB]->rank() == 2 + of_rows &&
              views[kOut]->rank() == 3 - of_rows && views[kOffsets]->rank() == 1,
          "a grouped product's tensors have the wrong number of dimensions");
  Modes a(*views[kA]), b(*views[kB]), out(*views[kOut]), offsets(*views[kOffsets]);
  require(a.extent(0) == b.extent(1), "a and b differ in K");
  require(out.extent(0) == b.extent(0) && out.extent(1) == a.extent(1), "out has the wrong shape");
  require(offsets.extent(0) == (of_rows ? b : out).extent(2), "each group needs one offset");
  analysis.gemm = {a.extent(1),
                   b.extent(0),
                   a.extent(0),
                   {offsets.extent(0), 1},
                   {a.stride(1), a.stride(0)},
                   {b.stride(0), b.stride(1), {b.stride(2)}},
                   {out.stride(1), out.stride(0), {out.stride(2)}}};
  analysis.groups = {of_rows ? Groups::of_rows : Groups::of_depth, nullptr, offsets.stride(0)};
}

void analyse_fusion(Analysis& analysis) {
  auto& views = analysis.bound.views;
  Fusion& fusion = analysis.fusion;
  auto vector = [&](Role role, int64_t length) -> ChannelVector {
    if (!views[role]) return {};
    require(views[role]->shape == std::vector{length},
            "a bias and scale_b must have shape [N], and scale_a [M]");
    return {nullptr, views[role]->strides[0] * dtype_bytes(views[role]->dtype), views[role]->dtype};
  };
  require(!views[kScaleA] || (views[kA]->rank() == 2 && views[kB]->rank() == 2),
          "a scaled product takes matrices");
  fusion.row_scale = vector(kScaleA, analysis.gemm.m);
  fusion.column_scale = vector(kScaleB, analysis.gemm.n);
  fusion.bias = vector(kBias, analysis.gemm.n);
  fusion.up_bias = vector(kUpBias, analysis.gemm.n);
  fusion.out_dtype = views[kOut]->dtype;
  if ((fusion.is_gated = analysis.has(kUp))) {
    require(views[kB]->rank() == 2 && views[kUp]->shape == views[kB]->shape,
            "gate and up must be matrices of one shape");
    Modes up(*views[kUp]);
    analysis.up = {up.stride(0), up.stride(1)};
  }
  if (auto& aux = views[kAux]) {
    Modes like(*aux), out(*views[kOut]);
    bool is_alike = like.size() == out.size() + fusion.is_gated &&
                    like.extent(out.size()) == 1 + fusion.is_gated;
    for (int i = 0; i < out.size(); ++i)
      is_alike &= like.extent(i) == out.extent(i) && like.stride(i) == out.stride(i);
    require(is_alike, "aux must have out's shape and strides, twice over if gated");
    views[kOut]->alignment = std::min(
        views[kOut]->alignment, fusion.is_gated ? aux->after(0, 1).alignment : aux->alignment);
  }
}

/// The addresses at one index of the outer modes. `steps` has the offsets, in elements.
Pointers pointers_at(const Analysis& analysis, const Call& call, const Mode& steps) {
  auto address = [&](Role role, int64_t elements = 0) -> void* {
    const auto& view = analysis.bound.views[role];
    if (!view) return nullptr;
    return static_cast<char*>(call.tensors[view->index]) + view->offset +
           elements * dtype_bytes(view->dtype);
  };
  Pointers found{address(kA, steps.a),     address(kB, steps.b), address(kUp),
                 address(kOut, steps.out), analysis.fusion,      analysis.groups};
  Fusion& fusion = found.fusion;
  fusion.row_scale.data = address(kScaleA), fusion.column_scale.data = address(kScaleB);
  fusion.bias.data = address(kBias), fusion.up_bias.data = address(kUpBias);
  fusion.residual = address(kResidual, steps.residual);
  if ((fusion.aux[0] = address(kAux, steps.out)) && fusion.is_gated) {
    fusion.aux[1] = address(kAux, steps.out + analysis.bound.views[kAux]->strides[0]);
  }
  found.groups.offsets = static_cast<const int32_t*>(address(kOffsets));
  return found;
}

}  // namespace

Fusion Fusion::swapped() const {
  Fusion result = *this;
  std::swap(result.row_scale, result.column_scale);
  result.bias_by_row = !bias_by_row;
  result.residual_strides = residual_strides.transposed();
  return result;
}

bool Analysis::has_supported_out_dtype() const {
  DType in = bound.input_dtype(), out = dtype(kOut);
  if (bound.form == Form::scaled) return true;
  if (in == DType::i8) return out == DType::i32;
  return is_float(in) && (out == in || (in <= DType::bf16 && out == DType::f32));
}

Analysis analyse(const Problem& problem) {
  Analysis analysis{bind_tensors(problem)};
  analysis.has(kOffsets) ? analyse_groups(analysis) : analyse_product(analysis);
  analyse_fusion(analysis);
  analysis.fusion.activation = Activation::of(problem);
  analysis.allows_tf32 = analysis.dtype(kA) == DType::f32 && option(problem, "tf32");
  analysis.is_fast = is_fp8(analysis.dtype(kA)) && option(problem, "fast");
  analysis.is_chained =
      analysis.dtype(kA) == DType::f32 && !analysis.allows_tf32 && option(problem, "chained");
  analysis.is_last_use = option(problem, "last_use");
  return analysis;
}

Order Analysis::order(Role role) const {
  int64_t rows = role == kA ? gemm.m : gemm.n;
  const Strides& strides = role == kA ? gemm.a : role == kB ? gemm.b : up;
  bool along_k = is_tma_matrix(rows, gemm.k, strides, alignment(role), dtype(role));
  bool along_rows = is_tma_matrix(gemm.k, rows, strides.transposed(), alignment(role), dtype(role));
  return along_k ? Order::k_major : along_rows ? Order::mn_major : Order::strided;
}

bool has_aligned_rows(const Gemm& gemm, int alignment, DType dtype) {
  // Whole 16-byte pieces only, so that a store never touches the bytes after a row.
  return is_tma_stride(gemm.n, dtype) && is_tma_matrix(gemm.m, gemm.n, gemm.out, alignment, dtype);
}

Launches repeat_over_outer_modes(const Analysis& analysis, int64_t workspace_bytes,
                                 std::function<void(const Pointers&, const Call&)> enqueue) {
  const Gemm& gemm = analysis.gemm;
  // Rows that no group has are still written.
  bool has_items = (gemm.batch[0] && gemm.batch[1]) || analysis.groups.mode == Groups::of_rows;
  int64_t repeats = gemm.m && gemm.n && has_items ? 1 : 0;
  for (const Mode& mode : analysis.outer) repeats *= mode.extent;

  return {workspace_bytes, [=, enqueue = std::move(enqueue)](const Call& call) {
            for (int64_t repeat = 0; repeat < repeats; ++repeat) {
              Mode steps{};
              int64_t rest = repeat;
              for (const Mode& mode : analysis.outer) {
                int64_t index = rest % mode.extent;
                rest /= mode.extent;
                steps.a += index * mode.a, steps.b += index * mode.b;
                steps.out += index * mode.out, steps.residual += index * mode.residual;
              }
              enqueue(pointers_at(analysis, call, steps), call);
            }
          }};
}

}  // namespace cudakern::matmul
