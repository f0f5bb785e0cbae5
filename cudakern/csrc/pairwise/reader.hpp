// Reads a problem's pair tensors, its layers and its precision.
//
// The options are eps, and the flags bf16, f16 and tf32, which ask for a precision. With none of
// them, it is that of x.
#pragma once

#include "core/requirement.hpp"
#include "pairwise/window.hpp"

namespace cudakern::pairwise {

/// The lowest precision that a GEMM's operands may have. fp16 has TF32's mantissa.
enum class Precision { bf16, f16, f32, f64 };

std::string precision_name(Precision precision);

struct Numerics {
  Precision precision;
  bool is_tf32;  // the precision is f16, but only the products' operands may be rounded to it
  double eps;

  /// The type in which PyTorch would keep the intermediates.
  DType dtype() const;
};

/// A layer that is a matrix product, with what the matmul family needs to read it in place.
struct Linear : Layer {
  int rows = 0, depth = 0;
  int weight_alignment, bias_alignment;
};

/// A dimension of a call's pairs, with the stride in bytes of each tensor, by its slot.
struct Mode {
  int64_t extent;
  std::vector<int64_t> strides;
};

/// A call's pairs as (item, row, column). The host loops over the modes that do not merge into
/// them.
struct PairModes {
  Mode item, row, column;
  std::vector<Mode> outer;

  Window window() const;
  int64_t repeats() const;
  /// Runs `step` for each index of the outer modes.
  Step repeated(Step step) const;
};

/// Each method throws std::invalid_argument if the tensors are malformed.
class Reader {
 public:
  /// x is the problem's first tensor.
  Reader(const Problem& problem, Requirement require);

  const Tensor& tensor(int slot) const;
  Numerics numerics() const;

  /// A layer's bias follows its weight. Either may be absent from a norm.
  Layer norm(int slot, int64_t width) const;
  Layer layer(int slot, int64_t rows, int64_t depth) const;
  Linear linear(int slot, int64_t depth) const;

  /// For x and `others`, which are absent or have its shape but for their channels. `mask` has no
  /// channels, and may broadcast. Unless `keeps_sides`, x may have any rank, and its modes are
  /// arranged freely.
  PairModes modes(const std::vector<int>& others, bool keeps_sides,
                  int mask = Address::kAbsent) const;

  /// A tensor that `modes` covers. It may be absent.
  PairTensor pairs(const PairModes& modes, int slot) const;
  PairTensor mask(const PairModes& modes, int slot) const;

 private:
  TypedAddress typed(int slot) const;
  Matrix matrix(int slot, const std::vector<int64_t>& shape) const;

  const Problem& problem_;
  Requirement require_;
};

/// The traits of a problem whose pairs are independent.
Traits pair_traits(const Problem& problem, const Numerics& numerics, const PairModes& modes,
                   const PairTensor& x);

/// The bytes of a tensor that a plan may use as scratch: 0 unless it is dense and aligned.
int64_t dense_bytes(const Tensor& tensor);

}  // namespace cudakern::pairwise
