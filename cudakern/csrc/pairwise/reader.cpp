// Checks a problem's tensors, and describes them for the kernels: see reader.hpp.
#include "pairwise/reader.hpp"

#include <algorithm>

#include "core/arguments.hpp"

namespace cudakern::pairwise {
namespace {

constexpr int64_t kMaxWidth = 1 << 24;

bool is_shorter(const Mode& one, const Mode& other) { return one.extent < other.extent; }

/// Merges the modes that continue each other, and drops those of one index.
std::vector<Mode> coalesce(const std::vector<Mode>& modes) {
  std::vector<Mode> merged;
  for (const Mode& mode : modes) {
    if (mode.extent == 1) continue;
    std::vector<int64_t> whole = mode.strides;
    for (int64_t& stride : whole) stride *= mode.extent;
    if (!merged.empty() && merged.back().strides == whole) {
      merged.back() = {merged.back().extent * mode.extent, mode.strides};
    } else {
      merged.push_back(mode);
    }
  }
  return merged;
}

}  // namespace

std::string precision_name(Precision precision) {
  const char* names[] = {"bf16", "f16", "f32", "f64"};
  return names[int(precision)];
}

DType Numerics::dtype() const {
  const DType dtypes[] = {DType::bf16, DType::f16, DType::f32, DType::f64};
  return is_tf32 ? DType::f32 : dtypes[int(precision)];
}

Window PairModes::window() const {
  return {item.extent, 0, 0, row.extent, column.extent, round_up(column.extent, kWarpPairs)};
}

int64_t PairModes::repeats() const {
  int64_t count = 1;
  for (const Mode& mode : outer) count *= mode.extent;
  return count;
}

Step PairModes::repeated(Step step) const {
  if (outer.empty()) return step;
  return [step, outer = outer, count = repeats()](const Call& call) {
    for (int64_t repeat = 0; repeat < count; ++repeat) {
      std::vector<void*> tensors(call.tensors, call.tensors + outer[0].strides.size());
      int64_t rest = repeat;
      for (const Mode& mode : outer) {
        for (size_t slot = 0; slot < tensors.size(); ++slot) {
          tensors[slot] =
              static_cast<char*>(tensors[slot]) + rest % mode.extent * mode.strides[slot];
        }
        rest /= mode.extent;
      }
      step({tensors.data(), call.workspace, call.stream, call.ordinal});
    }
  };
}

Reader::Reader(const Problem& problem, Requirement require) : problem_(problem), require_(require) {
  require(tensor(0).rank() >= 1 && is_float(tensor(0).dtype), "x must be [..., C], of floats");
}

const Tensor& Reader::tensor(int slot) const {
  require_(slot < int(problem_.tensors.size()) && problem_.tensors[slot], "a tensor is missing");
  return *problem_.tensors[slot];
}

Numerics Reader::numerics() const {
  DType x = tensor(0).dtype;
  auto asks = [&](const char* flag) { return option(problem_, flag) != 0; };
  Precision precision = x == DType::f64               ? Precision::f64
                        : asks("bf16")                ? Precision::bf16
                        : asks("f16") || asks("tf32") ? Precision::f16
                        : x == DType::f32             ? Precision::f32
                        : x == DType::bf16            ? Precision::bf16
                                                      : Precision::f16;
  bool is_tf32 = precision == Precision::f16 && x == DType::f32 && !asks("f16");
  return {precision, is_tf32, option(problem_, "eps")};
}

Layer Reader::norm(int slot, int64_t width) const {
  return {matrix(slot, {width}), matrix(slot + 1, {width})};
}

Layer Reader::layer(int slot, int64_t rows, int64_t depth) const {
  require_(problem_.tensors[slot].has_value(), "a projection has no weight");
  require_(std::min(rows, depth) >= 1 && std::max(rows, depth) <= 2 * kMaxWidth,
           "C and H must be 1 to 2^24");
  return {matrix(slot, {rows, depth}), matrix(slot + 1, {rows})};
}

Linear Reader::linear(int slot, int64_t depth) const {
  const Tensor& weight = tensor(slot);
  require_(weight.rank() == 2, "a parameter's shape or dtype is unfit");
  const auto& bias = problem_.tensors[slot + 1];
  return {layer(slot, weight.shape[0], depth), int(weight.shape[0]), int(depth), weight.alignment,
          bias ? bias->alignment : 0};
}

PairModes Reader::modes(const std::vector<int>& others, bool keeps_sides, int mask) const {
  const Tensor& x = tensor(0);
  int rank = x.rank() - 1;
  require_(!keeps_sides || rank >= 2, "x and out must be [..., N, N, C]");
  std::vector<Mode> all;
  for (int dim = 0; dim < rank; ++dim) {
    all.push_back({x.shape[dim], std::vector<int64_t>(problem_.tensors.size())});
  }
  auto add = [&](int slot, int dims) {
    const Tensor& own = tensor(slot);
    for (int dim = 0; dim < dims; ++dim) {
      Mode& mode = all[rank - dims + dim];
      if (own.shape[dim] == 1) continue;
      require_(own.shape[dim] == mode.extent, "the mask does not broadcast");
      mode.strides[slot] = own.strides[dim] * dtype_bytes(own.dtype);
    }
  };
  add(0, rank);
  for (int slot : others) {
    if (!problem_.tensors[slot]) continue;
    const Tensor& own = tensor(slot);
    require_(own.rank() == x.rank() &&
                 std::equal(x.shape.begin(), x.shape.end() - 1, own.shape.begin()) &&
                 is_float(own.dtype),
             "each pair tensor must hold floats, and have x's pairs");
    add(slot, rank);
  }
  if (mask != Address::kAbsent && problem_.tensors[mask]) {
    const Tensor& own = tensor(mask);
    require_(own.rank() <= rank, "the mask has too many dimensions");
    require_(own.dtype != DType::e4m3 && own.dtype != DType::e5m2, "the mask cannot be fp8");
    add(mask, own.rank());
  }

  // Takes the last mode, or the longest if the last is shorter than `least`.
  auto take = [&](int64_t least) {
    if (all.empty()) return Mode{1, std::vector<int64_t>(problem_.tensors.size())};
    auto at = all.back().extent < least ? std::max_element(all.begin(), all.end(), is_shorter)
                                        : all.end() - 1;
    Mode taken = *at;
    all.erase(at);
    return taken;
  };
  if (!keeps_sides) all = coalesce(all);
  PairModes found;
  found.column = take(keeps_sides ? 0 : kTilePairs);
  if (keeps_sides) found.row = take(0);
  all = coalesce(all);
  found.item = take(INT64_MAX);
  if (!keeps_sides) {
    // A tile may span rows but not items. Only an item's stride may pass 32 bits.
    found.row = take(INT64_MAX);
    const auto& strides = found.item.strides;
    if (*std::max_element(strides.begin(), strides.end()) >> 32 == 0)
      std::swap(found.row, found.item);
  }
  found.outer = all;
  return found;
}

PairTensor Reader::pairs(const PairModes& modes, int slot) const {
  PairTensor found = mask(modes, slot);
  if (!problem_.tensors[slot]) return found;
  const Tensor& own = tensor(slot);
  require_(own.shape.back() >= 1 && own.shape.back() <= kMaxWidth, "C and H must be 1 to 2^24");
  found.width = own.shape.back(), found.channel = own.strides.back() * found.element_bytes;
  int64_t offsets = own.alignment | found.item | found.row | found.column;
  for (const Mode& mode : modes.outer) offsets |= mode.strides[slot];
  found.vectors =
      own.strides.back() == 1 && (offsets | found.width * found.element_bytes) % 16 == 0;
  return found;
}

PairTensor Reader::mask(const PairModes& modes, int slot) const {
  TypedAddress base = typed(slot);
  return {base,
          modes.item.strides[slot],
          modes.row.strides[slot],
          modes.column.strides[slot],
          0,
          1,
          16 / base.element_bytes,
          false};
}

TypedAddress Reader::typed(int slot) const {
  const auto& own = problem_.tensors[slot];
  if (!own) return {{}, DType::f32, 4};
  return {{slot}, own->dtype, dtype_bytes(own->dtype)};
}

Matrix Reader::matrix(int slot, const std::vector<int64_t>& shape) const {
  Matrix found{typed(slot), 0, 0};
  const auto& own = problem_.tensors[slot];
  if (!own) return found;
  require_(own->shape == shape && is_float(own->dtype), "a parameter's shape or dtype is unfit");
  found.row = own->strides.front() * found.element_bytes;
  found.column = own->strides.back() * found.element_bytes;
  return found;
}

Traits pair_traits(const Problem& problem, const Numerics& numerics, const PairModes& modes,
                   const PairTensor& x) {
  return {{"dtype", dtype_name(x.dtype)},
          {"precision", precision_name(numerics.precision)},
          {"aligned", int64_t{x.vectors}},
          {"frugal", int64_t{option(problem, "frugal") != 0}},
          {"pairs", modes.item.extent * modes.row.extent * modes.column.extent},
          {"c", x.width}};
}

int64_t dense_bytes(const Tensor& tensor) {
  return tensor.is_dense() && tensor.alignment >= 16 ? tensor.span_bytes() : 0;
}

}  // namespace cudakern::pairwise
