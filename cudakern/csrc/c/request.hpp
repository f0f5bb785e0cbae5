// What each op's planning function fills in: the core's problem, and where the caller's tensors go.
//
// The core checks that tensors fit together. An op adds the checks that the core leaves to its
// callers, such as that of a convolution's output size.
#pragma once

#include <functional>

#include "c/signature.hpp"

namespace cudakern::c {

struct Request {
  Problem problem;
  Signature signature;

  // Each takes the caller's next tensor, and gives its place in the problem, for the op to adjust.
  Tensor& input(int slot, const char* name, const DLTensor* given);
  Tensor& output(int slot, const char* name, const DLTensor* given);
  std::optional<Tensor>& optional(int slot, const char* name, const DLTensor* given,
                                  bool is_written = false);

  /// Lets an output be the very tensor that was taken last.
  void allow_overwriting() { signature.operands.back().may_be_overwritten = true; }

  void set_activation(int activation);
  void set_eps(double eps);
};

void check_flags(unsigned flags, unsigned accepted);

/// The body of a planning function. `describe` fills in a problem of `slots` tensors.
cudakern_status make_plan(const char* function, cudakern_plan** plan, const cudakern_gpu* described,
                          const char* family, size_t slots,
                          const std::function<void(Request&)>& describe);

/// The same for any callable, since making a std::function of it may throw.
template <class Describe>
cudakern_status plan_op(const char* function, cudakern_plan** plan, const cudakern_gpu* described,
                        const char* family, size_t slots, const Describe& describe) {
  return make_plan(function, plan, described, family, slots, std::cref(describe));
}

}  // namespace cudakern::c
