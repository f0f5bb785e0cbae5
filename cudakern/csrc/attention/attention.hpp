// The attention family: out = softmax(scale * q k' + bias) v, where all rows share the bias.
//
// Its tensors have five dimensions, and any strides:
//   q             [B, R, heads, Q, D]    of out's dtype; or float32, which is rounded to that
//   k, v          [B, R, heads, K, D]    likewise
//   bias          [B, 1, heads, Q, K]
//   mask?         [B, R, 1, 1, K]        where it is zero, the logit is kMaskedLogit
//   lengths?      [B, R, 1, 1, 1]        masks the keys from this one on; 0 gives zeros
//   out           [B, R, heads, Q, D]
// Its options are "scale"; "tf32", which lets fp32 be rounded; and "frugal", which says that memory
// is short.
#pragma once

#include "pairwise/window.hpp"

namespace cudakern::attention {

using namespace pairwise;

constexpr float kMaskedLogit = -1e9f;

/// Up to this D, out may be q itself.
constexpr int kMaxWidthInPlace = 128;

/// Strides are in bytes. For the bias and the mask, `channel` goes along the keys.
struct HeadTensor : TypedAddress {
  int64_t batch, row, head, position, channel;
  int alignment;  // of every position's first channel

  CUTLASS_HOST_DEVICE int64_t offset(int64_t b, int64_t r, int64_t h, int64_t p) const {
    return b * batch + r * row + h * head + p * position;
  }
};

struct Attention {
  int batch, rows, heads, queries, keys, width;
  HeadTensor q, k, v, bias, mask, lengths, out;
  double scale;
  bool allows_tf32;

  CUTLASS_HOST_DEVICE bool is_masked() const {
    return mask.slot != Address::kAbsent || lengths.slot != Address::kAbsent;
  }
  double logits() const { return double(batch) * rows * heads * queries * keys; }
  void bind(const Call& call) { bind_all(call, q, k, v, bias, mask, lengths, out); }
};

/// It may be absent. Throws std::invalid_argument if it has another shape.
HeadTensor head_tensor(const Problem& problem, int slot, const std::vector<int64_t>& shape);

/// Throws std::invalid_argument if the tensors do not make an attention.
Attention analyse(const Problem& problem);

Traits traits(const Problem& problem);

/// attention_plain: the catch-all, on CUDA cores, for any GPU, width, stride and float type.
const Kernel& plain_kernel();

}  // namespace cudakern::attention
