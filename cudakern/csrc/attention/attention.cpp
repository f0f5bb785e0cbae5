// Checks an attention problem's tensors, and reads them into an Attention.
#include "attention/attention.hpp"

#include "core/arguments.hpp"
#include "core/requirement.hpp"

namespace cudakern::attention {
namespace {

enum Slot { kQ, kK, kV, kBias, kMask, kLengths, kOut };

constexpr Requirement require{"attention"};
constexpr int64_t kMaxExtent = 1 << 30;

}  // namespace

HeadTensor head_tensor(const Problem& problem, int slot, const std::vector<int64_t>& shape) {
  const auto& tensor = problem.tensors[slot];
  if (!tensor) return {};
  require(tensor->shape == shape, "a tensor's shape is unfit");
  int bytes = dtype_bytes(tensor->dtype), alignment = tensor->alignment;
  int64_t strides[5];
  for (int dim = 0; dim < 5; ++dim) {
    strides[dim] = shape[dim] > 1 ? tensor->strides[dim] * bytes : 0;
    if (dim < 4) alignment = alignment_after(alignment, strides[dim]);
  }
  return {{{slot}, tensor->dtype, bytes},
          strides[0],
          strides[1],
          strides[2],
          strides[3],
          strides[4],
          alignment};
}

Attention analyse(const Problem& problem) {
  const auto& tensors = problem.tensors;
  require(tensors.size() == kOut + 1 && tensors[kQ] && tensors[kK] && tensors[kV] &&
              tensors[kBias] && tensors[kOut] && tensors[kQ]->rank() == 5 &&
              tensors[kK]->rank() == 5,
          "takes q, k, v, a bias, a mask or lengths, and out, each of five dimensions");
  const auto& shape = tensors[kQ]->shape;
  int64_t b = shape[0], r = shape[1], h = shape[2], q = shape[3], k = tensors[kK]->shape[3],
          d = shape[4];
  require(std::max({b, r, h, q, k, d}) <= kMaxExtent, "each size must be at most 2^30");
  require(!tensors[kMask] || !tensors[kLengths], "takes a mask or lengths, not both");

  Attention a{int(b), int(r), int(h), int(q), int(k), int(d)};
  a.q = head_tensor(problem, kQ, shape), a.out = head_tensor(problem, kOut, shape);
  a.k = head_tensor(problem, kK, {b, r, h, k, d}), a.v = head_tensor(problem, kV, {b, r, h, k, d});
  a.bias = head_tensor(problem, kBias, {b, 1, h, q, k});
  a.mask = head_tensor(problem, kMask, {b, r, 1, 1, k});
  a.lengths = head_tensor(problem, kLengths, {b, r, 1, 1, 1});
  require(is_float(a.out.dtype) && is_float(a.bias.dtype), "the bias and out must hold floats");
  require(a.mask.dtype != DType::e4m3 && a.mask.dtype != DType::e5m2, "the mask cannot be fp8");
  require(!tensors[kLengths] || a.lengths.dtype == DType::i32 || a.lengths.dtype == DType::i64,
          "the lengths must be int32 or int64");
  for (const HeadTensor& each : {a.q, a.k, a.v}) {
    require(each.dtype == a.out.dtype || (each.dtype == DType::f32 && a.out.element_bytes == 2),
            "q, k and v must have out's dtype, or be float32 beside a 16-bit out");
  }
  a.scale = option(problem, "scale", 1);
  a.allows_tf32 = option(problem, "tf32") && a.out.dtype == DType::f32;
  return a;
}

Traits traits(const Problem& problem) {
  Attention a = analyse(problem);
  return {{"dtype", a.allows_tf32 ? "tf32" : dtype_name(a.out.dtype)},
          {"masked", int64_t{a.is_masked()}},
          {"frugal", int64_t{option(problem, "frugal") != 0}},
          {"batch", a.batch},
          {"rows", a.rows},
          {"heads", a.heads},
          {"queries", a.queries},
          {"keys", a.keys},
          {"d", a.width}};
}

}  // namespace cudakern::attention
