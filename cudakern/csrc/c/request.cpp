// Checks a planning function's tensors and options, and records them in a Request.
#include "c/request.hpp"

#include "core/activation.hpp"

namespace cudakern::c {

std::optional<Tensor>& Request::optional(int slot, const char* name, const DLTensor* given,
                                         bool is_written) {
  Operand operand{name, slot};
  if (given) {
    auto [tensor, extent, ordinal] = read_tensor(name, *given);
    if (signature.ordinal < 0) signature.ordinal = ordinal;
    CUDAKERN_REQUIRE(ordinal == signature.ordinal,
                     operand.name + " is on GPU " + std::to_string(ordinal) +
                         "; it must be with the other tensors, on GPU " +
                         std::to_string(signature.ordinal));
    CUDAKERN_REQUIRE(!is_written || !may_overlap_itself(tensor),
                     operand.name + " is " + to_text(tensor) +
                         ", so its elements may share memory; an output's must not");
    tensor.written = is_written;
    operand.planned = tensor;
  }
  signature.operands.push_back(operand);
  return problem.tensors.at(slot) = operand.planned;
}

Tensor& Request::input(int slot, const char* name, const DLTensor* given) {
  CUDAKERN_REQUIRE(given, std::string(name) + " is NULL; it must be a tensor");
  return *optional(slot, name, given);
}

Tensor& Request::output(int slot, const char* name, const DLTensor* given) {
  CUDAKERN_REQUIRE(given, std::string(name) + " is NULL; it must be a tensor");
  return *optional(slot, name, given, true);
}

void Request::set_activation(int activation) {
  constexpr auto is = [](int code, Activation::Kind kind) { return code == kind; };
  static_assert(is(CUDAKERN_IDENTITY, Activation::none) && is(CUDAKERN_RELU, Activation::relu) &&
                    is(CUDAKERN_RELU6, Activation::relu6) && is(CUDAKERN_GELU, Activation::gelu) &&
                    is(CUDAKERN_HARDSWISH, Activation::hardswish) &&
                    is(CUDAKERN_GELU_TANH, Activation::gelu_tanh) &&
                    is(CUDAKERN_SILU, Activation::silu) &&
                    is(CUDAKERN_SIGMOID, Activation::sigmoid) &&
                    is(CUDAKERN_QUICK_GELU, Activation::quick_gelu),
                "the header's codes are the core's");
  CUDAKERN_REQUIRE(activation >= CUDAKERN_IDENTITY && activation <= CUDAKERN_QUICK_GELU,
                   "activation is " + std::to_string(activation) +
                       "; it must be from CUDAKERN_IDENTITY to CUDAKERN_QUICK_GELU");
  problem.options["activation"] = activation;
}

void Request::set_eps(double eps) {
  CUDAKERN_REQUIRE(eps >= 0 && std::isfinite(eps),
                   "eps is " + std::to_string(eps) + "; it must be finite, and 0 or more");
  problem.options["eps"] = eps;
}

void check_flags(unsigned flags, unsigned accepted) {
  CUDAKERN_REQUIRE(!(flags & ~accepted), "flags is " + std::to_string(flags) +
                                             "; this op takes only the bits of " +
                                             std::to_string(accepted));
}

}  // namespace cudakern::c
