#include "matmul/gemm.hpp"

#include <algorithm>

#include "core/tensor_map.hpp"

namespace cudakern::matmul {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(std::string("matmul: ") + message);
}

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

/// Absorbs into `inner` each mode that continues it in all three tensors.
void absorb(Mode& inner, std::vector<Mode>& modes) {
  auto continues = [&](const Mode& mode) {
    return mode.a == inner.a * inner.extent && mode.b == inner.b * inner.extent &&
           mode.out == inner.out * inner.extent;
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
    absorb(merged.back(), modes);
  }
  std::stable_sort(merged.begin(), merged.end(),
                   [](Mode x, Mode y) { return x.extent > y.extent; });
  return merged;
}

/// Any batch mode that shares B is more rows of A. The longest makes the fullest tiles.
void lengthen_rows(Mode& rows, std::vector<Mode>& batch) {
  for (Mode& mode : batch) {
    bool rows_are_contiguous = rows.a == 1;     // then TMA depends on them
    bool is_rows = mode.b == 0 && mode.a != 0;  // TMA cannot repeat one row
    if (is_rows && mode.extent > rows.extent && !rows_are_contiguous) std::swap(mode, rows);
  }
  auto is_unit = [](const Mode& mode) { return mode.extent == 1; };
  batch.erase(std::remove_if(batch.begin(), batch.end(), is_unit), batch.end());
}

int alignment_after_step(int alignment, int64_t stride, DType dtype) {
  while (stride * dtype_bytes(dtype) % alignment) alignment /= 2;
  return alignment;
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

}  // namespace

Analysis analyse(const Problem& problem) {
  const auto& tensors = problem.tensors;
  require(tensors.size() == 4 && tensors[0] && tensors[1] && tensors[3],
          "takes the tensors a, b, an optional bias, and out");
  const Tensor &a = *tensors[0], &b = *tensors[1], &out = *tensors[3];
  const auto& bias = tensors[2];
  require(a.rank() >= 1 && b.rank() >= 1, "a and b need at least one dimension");
  require(a.dtype == b.dtype && (!bias || bias->dtype == a.dtype), "the inputs' dtypes differ");

  Modes in_a(a), in_b(b), in_out(out);  // (K, M, ...), (N, K, ...), (N, M, ...)
  if (b.rank() == 1) in_b.insert_unit(0), in_out.insert_unit(0);
  if (a.rank() == 1) in_a.insert_unit(1), in_out.insert_unit(1);
  int64_t n = in_b.extent(0), k = in_a.extent(0);
  require(in_b.extent(1) == k, "a and b differ in K");
  require(in_out.size() == std::max(in_a.size(), in_b.size()) && in_out.extent(0) == n &&
              in_out.extent(1) == in_a.extent(1),
          "out has the wrong shape");
  require(!bias || (bias->rank() == 1 && bias->shape[0] == n), "the bias must have shape [N]");

  std::vector<Mode> batch;
  for (int i = 2; i < in_out.size(); ++i) {
    int64_t extent = in_a.extent(i) == 1 ? in_b.extent(i) : in_a.extent(i);
    require(in_out.extent(i) == extent && (in_b.extent(i) == 1 || in_b.extent(i) == extent),
            "the batch dimensions do not broadcast to those of out");
    if (extent != 1) batch.push_back({extent, in_a.stride(i), in_b.stride(i), in_out.stride(i)});
  }
  Mode rows{in_a.extent(1), in_a.stride(1), 0, in_out.stride(1)};
  if (rows.extent > 1) absorb(rows, batch);
  batch = coalesce(std::move(batch));
  lengthen_rows(rows, batch);
  if (batch.size() < 2) batch.resize(2, Mode{1, 0, 0, 0});

  Analysis analysis{{},          a.dtype,     out.dtype,     bias.has_value(),
                    a.alignment, b.alignment, out.alignment, {batch.begin() + 2, batch.end()}};
  analysis.gemm = {rows.extent,
                   n,
                   k,
                   {batch[0].extent, batch[1].extent},
                   {rows.a, in_a.stride(0), {batch[0].a, batch[1].a}},
                   {in_b.stride(0), in_b.stride(1), {batch[0].b, batch[1].b}},
                   {rows.out, in_out.stride(0), {batch[0].out, batch[1].out}},
                   bias ? bias->strides[0] : 0,
                   false};
  for (const Mode& mode : analysis.outer) {
    analysis.a_alignment = alignment_after_step(analysis.a_alignment, mode.a, a.dtype);
    analysis.b_alignment = alignment_after_step(analysis.b_alignment, mode.b, b.dtype);
    analysis.out_alignment = alignment_after_step(analysis.out_alignment, mode.out, out.dtype);
  }
  auto last_use = problem.options.find("last_use");
  analysis.is_last_use = last_use != problem.options.end() && last_use->second;
  return analysis;
}

Order operand_order(int64_t rows, int64_t k, const Strides& strides, int alignment, DType dtype) {
  Strides transposed{strides.column, strides.row, {strides.batch[0], strides.batch[1]}};
  bool along_k = is_tma_matrix(rows, k, strides, alignment, dtype);
  bool along_rows = is_tma_matrix(k, rows, transposed, alignment, dtype);
  return along_k ? Order::k_major : along_rows ? Order::mn_major : Order::strided;
}

bool has_aligned_rows(const Gemm& gemm, int alignment, DType dtype) {
  // Whole 16-byte pieces only, so that a store never touches the bytes after a row.
  return is_tma_stride(gemm.n, dtype) && is_tma_matrix(gemm.m, gemm.n, gemm.out, alignment, dtype);
}

Launches repeat_over_outer_modes(const Analysis& analysis, int64_t workspace_bytes,
                                 std::function<void(const Pointers&, const Call&)> enqueue) {
  const Gemm& gemm = analysis.gemm;
  int64_t repeats = gemm.m && gemm.n && gemm.batch[0] && gemm.batch[1] ? 1 : 0;
  for (const Mode& mode : analysis.outer) repeats *= mode.extent;
  int in_bytes = dtype_bytes(analysis.dtype), out_bytes = dtype_bytes(analysis.out_dtype);

  return {workspace_bytes, [=, enqueue = std::move(enqueue)](const Call& call) {
            for (int64_t repeat = 0; repeat < repeats; ++repeat) {
              auto* a = static_cast<const char*>(call.tensors[0]);
              auto* b = static_cast<const char*>(call.tensors[1]);
              auto* out = static_cast<char*>(call.tensors[3]);
              int64_t rest = repeat;
              for (const Mode& mode : analysis.outer) {
                int64_t index = rest % mode.extent;
                rest /= mode.extent;
                a += index * mode.a * in_bytes;
                b += index * mode.b * in_bytes;
                out += index * mode.out * out_bytes;
              }
              enqueue({a, b, analysis.has_bias ? call.tensors[2] : nullptr, out}, call);
            }
          }};
}

Traits traits(const Problem& problem) {
  Analysis analysis = analyse(problem);
  const Gemm& gemm = analysis.gemm;
  auto order = [&](int64_t rows, const Strides& strides, int alignment) -> std::string {
    const char* names[] = {"k-major", "mn-major", "strided"};
    return names[int(operand_order(rows, gemm.k, strides, alignment, analysis.dtype))];
  };
  auto writable = [&](const Gemm& view) {
    return has_aligned_rows(view, analysis.out_alignment, analysis.out_dtype);
  };
  std::string out = writable(gemm) ? "rows" : writable(gemm.swapped()) ? "columns" : "strided";
  Traits found{{"dtype", dtype_name(analysis.dtype)},
               {"out_dtype", dtype_name(analysis.out_dtype)},
               {"a", order(gemm.m, gemm.a, analysis.a_alignment)},
               {"b", order(gemm.n, gemm.b, analysis.b_alignment)},
               {"out", out},
               {"bias", int64_t{analysis.has_bias}},
               {"batch", gemm.batch[0] * gemm.batch[1]},
               {"m", gemm.m},
               {"n", gemm.n},
               {"k", gemm.k}};
  if (analysis.is_last_use) found["last_use"] = int64_t{1};  // plain calls' keys are stored without
  return found;
}

}  // namespace cudakern::matmul
