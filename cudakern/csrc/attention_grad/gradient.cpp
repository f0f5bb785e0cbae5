// Checks an attention_grad problem's tensors, and reads them into a Gradient.
#include "attention_grad/gradient.hpp"

#include "core/requirement.hpp"

namespace cudakern::attention_grad {
namespace {

enum Slot { kQ, kK, kV, kBias, kDk = 7, kDv, kDbias, kDq };

constexpr Requirement require{"attention_grad"};

Problem forward_of(const Problem& problem) {
  require(problem.tensors.size() == kDq + 1 && problem.tensors[kDq] &&
              problem.tensors[kDk].has_value() == problem.tensors[kDv].has_value(),
          "takes an attention's tensors, then dk and dv or neither, dbias or none, and dq");
  return {{problem.tensors.begin(), problem.tensors.begin() + kDk}, problem.options};
}

}  // namespace

Gradient analyse(const Problem& problem) {
  auto result = [&](Slot slot, Slot of) {
    const auto &own = problem.tensors[slot], &input = problem.tensors[of];
    require(!own || own->dtype == input->dtype, "a gradient must have its tensor's dtype");
    return head_tensor(problem, slot, input->shape);
  };
  Gradient g{attention::analyse(forward_of(problem)), result(kDq, kQ), result(kDk, kK),
             result(kDv, kV), result(kDbias, kBias)};
  require(g.logits() > 0 && g.width > 0, "needs every dimension to be at least 1");
  return g;
}

Traits traits(const Problem& problem) {
  Gradient g = analyse(problem);
  Traits found = attention::traits(forward_of(problem));
  found.erase("frugal");
  found["of_keys"] = int64_t{g.needs_keys()}, found["of_bias"] = int64_t{g.needs_bias()};
  return found;
}

}  // namespace cudakern::attention_grad
