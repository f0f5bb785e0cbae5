// Checks a problem's tensors, and takes their batch off them: see item.hpp.
#include "msa/item.hpp"

#include <cmath>

namespace cudakern::msa {

Item::Item(const Problem& problem, size_t slots)
    : Numerics(Reader(problem, require).numerics()), problem_(problem) {
  require(problem.tensors.size() == slots, "a tensor is missing");
  const std::vector<int64_t>& shape = problem.tensors[0]->shape;
  require(shape.size() >= 3, "m must be [..., S, N, C]");
  depth = shape.end()[-3], n = shape.end()[-2], c = shape.back();
  for (auto extent = shape.begin(); extent < shape.end() - 3; ++extent) {
    batch_.outer.push_back({*extent, std::vector<int64_t>(slots)});
  }
  take(0, {depth, n, c});
}

void Item::take(int slot, const std::vector<int64_t>& shape, bool is_mask) {
  if (is_mask && !problem_.tensors[slot]) return;
  Tensor own = reader().tensor(slot);
  int batch = batch_.outer.size(), absent = batch + int(shape.size()) - own.rank();
  if (is_mask) {
    require(absent >= 0, "the mask has too many dimensions");
    require(own.dtype != DType::e4m3 && own.dtype != DType::e5m2, "the mask cannot be fp8");
    own.shape.insert(own.shape.begin(), absent, 1);
    own.strides.insert(own.strides.begin(), absent, 0);
  } else {
    require(absent == 0, "a tensor's shape does not go with m's and the weights'");
    require(is_float(own.dtype) && (own.dtype == DType::f64) == (precision == Precision::f64),
            "z and out must hold floats, and float64 only if m does");
  }
  for (int dim = 0; dim < own.rank(); ++dim) {
    int64_t extent = dim < batch ? batch_.outer[dim].extent : shape[dim - batch];
    require(own.shape[dim] == extent || (is_mask && own.shape[dim] == 1),
            is_mask ? "the mask does not broadcast"
                    : "a tensor's shape does not go with m's and the weights'");
    if (own.shape[dim] == 1) own.strides[dim] = 0;
    if (dim >= batch) continue;
    int64_t bytes = batch_.outer[dim].strides[slot] = own.strides[dim] * dtype_bytes(own.dtype);
    own.alignment = alignment_after(own.alignment, bytes);
  }
  own.shape = shape;
  own.strides.erase(own.strides.begin(), own.strides.begin() + batch);
  problem_.tensors[slot] = own;
}

std::optional<Operand> Item::operand(int slot) const {
  if (!problem_.tensors[slot]) return std::nullopt;
  return Operand{{slot}, *problem_.tensors[slot]};
}

Operand Item::rows(int slot, int64_t first, int64_t count) const {
  Tensor own = *problem_.tensors[slot];
  int64_t offset = first * own.strides[0] * dtype_bytes(own.dtype);
  own.shape[0] = count, own.alignment = alignment_after(own.alignment, offset);
  return {{slot, offset}, own};
}

Matrix Item::matrix(int slot) const {
  const auto& own = problem_.tensors[slot];
  if (!own) return {{{}, DType::f32, 4}, 0, 0};
  int bytes = dtype_bytes(own->dtype);
  return {{{slot}, own->dtype, bytes}, own->strides[0] * bytes, own->strides[1] * bytes};
}

void Item::check_size() const {
  constexpr int64_t kMaxN = 1 << 15, kMaxCells = 1 << 30;
  if (n == 0 || batch_.repeats() == 0) throw Refusal("needs N and the batch to be at least 1");
  if (n > kMaxN || depth > kMaxCells / round_up(n, kRowStep)) {
    throw Refusal("takes N up to 32,768, and S x N up to 2^30");
  }
}

int64_t band_rows(int64_t rows, double row_bytes, int bands) {
  constexpr double kBandBytes = 1 << 27;  // smaller bands would be bound by their launches
  constexpr double kMaxBands = 64;        // each has plans of its own
  if (bands == 0) bands = std::clamp(std::ceil(rows * row_bytes / kBandBytes), 1.0, kMaxBands);
  return ceil_div(rows, bands);
}

Address reserve(Bands& steps, DType dtype, const std::vector<int64_t>& shape) {
  constexpr double kMaxBytes = int64_t{1} << 48;
  double bytes = dtype_bytes(dtype);
  for (int64_t extent : shape) bytes *= extent;
  if (bytes > kMaxBytes) throw Refusal("would need over 2^48 bytes of workspace");
  return Address::in_workspace(steps.workspace().reserve(bytes));
}

Operand view(Address at, DType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides) {
  return {at, {dtype, std::move(shape), std::move(strides), alignment_after(16, at.offset), false}};
}

}  // namespace cudakern::msa
