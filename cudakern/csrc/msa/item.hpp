// One item of a call's batch, which is all that either op plans for.
#pragma once

#include "core/arguments.hpp"
#include "pairwise/bands.hpp"

namespace cudakern::msa {

using namespace pairwise;

inline constexpr Requirement require{"msa"};

/// Rows of this many elements start at 16 bytes, so no product copies them.
constexpr int kRowStep = 8;

/// Each method throws std::invalid_argument if the tensors are malformed.
class Item : public Numerics {
 public:
  /// m is the first of `slots` tensors.
  Item(const Problem& problem, size_t slots);

  /// Takes the batch's dimensions off a tensor, which leaves `shape`. Only a mask, which may be
  /// absent, broadcasts.
  void take(int slot, const std::vector<int64_t>& shape, bool is_mask = false);

  const Problem& problem() const { return problem_; }
  Reader reader() const { return {problem_, require}; }
  std::optional<Operand> operand(int slot) const;
  /// `count` indices of a tensor's first dimension.
  Operand rows(int slot, int64_t first, int64_t count) const;
  /// A mask, or the first two dimensions of another tensor.
  Matrix matrix(int slot) const;

  /// Throws Refusal if it is empty, or would overflow the kernels' 32-bit indices.
  void check_size() const;
  /// Runs `step` for each item.
  Step repeated(Step step) const { return batch_.repeated(std::move(step)); }

  int64_t depth, n, c;

 private:
  Problem problem_;
  PairModes batch_;
};

struct Op {
  const char* name;
  Item (*item)(const Problem& problem);
  void (*add_steps)(const Item& item, int bands, Bands& steps);
};

extern const Op kOuterProduct, kAveraging;

/// The rows of each band but the last. `bands` is the run-time argument.
int64_t band_rows(int64_t rows, double row_bytes, int bands);

Address reserve(Bands& steps, DType dtype, const std::vector<int64_t>& shape);

/// A tensor in the workspace. Strides are in elements.
Operand view(Address at, DType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides);

/// Adds a launch of kernels.cu, whose threads stride over `count` indices.
template <class Params>
void add_launch(Bands& steps, const Entry& entry, int64_t count, const Params& fixed) {
  constexpr int kThreads = 256;
  if (count == 0) return;
  steps.add([=, &entry](const Call& call, const Band&) {
    Params params = fixed;
    params.bind(call);
    entry.launch({blocks_for(count, kThreads), kThreads}, &params, call);
  });
}

}  // namespace cudakern::msa
