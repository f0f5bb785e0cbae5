// A problem that a composite variant hands to another family.
#pragma once

#include "core/plan.hpp"
#include "pairwise/reader.hpp"

namespace cudakern::pairwise {

/// One of a part's tensors, within the whole call's tensors or its workspace.
struct Operand {
  Address first;
  Tensor tensor;

  Operand transposed(int one = 0, int other = 1) const {
    Operand result = *this;
    std::swap(result.tensor.shape[one], result.tensor.shape[other]);
    std::swap(result.tensor.strides[one], result.tensor.strides[other]);
    return result;
  }

  /// With a new mode of one index.
  Operand with_mode_at(int place) const {
    Operand result = *this;
    result.tensor.shape.insert(result.tensor.shape.begin() + place, 1);
    result.tensor.strides.insert(result.tensor.strides.begin() + place, 0);
    return result;
  }

  Operand written() const {
    Operand result = *this;
    result.tensor.written = true;
    return result;
  }
};

using Operands = std::vector<std::optional<Operand>>;
using Options = std::map<std::string, double>;

class Part {
 public:
  Part(const Delegate& delegate, const std::string& op, const Operands& operands,
       const Options& options)
      : plan_(delegate(op, problem_of(operands, options))) {
    for (const auto& each : operands) addresses_.push_back(each ? each->first : Address{});
  }

  int64_t workspace_bytes() const { return plan_.workspace_bytes(); }

  /// The last tensor lies `shift` bytes after its planned place.
  void enqueue(const Call& call, char* workspace, int64_t shift = 0) const {
    std::vector<void*> tensors;
    for (const Address& each : addresses_) tensors.push_back(each.at(call));
    tensors.back() = addresses_.back().at(call) + shift;
    plan_.enqueue({tensors.data(), workspace, call.stream, call.ordinal});
  }

 private:
  static Problem problem_of(const Operands& operands, const Options& options) {
    Problem problem{{}, options};
    for (const auto& each : operands) {
      problem.tensors.push_back(each ? std::optional(each->tensor) : std::nullopt);
    }
    return problem;
  }

  Plan plan_;
  std::vector<Address> addresses_;
};

}  // namespace cudakern::pairwise
