// Generated from templates/attention_grad/plain.cpp.j2 by `python -m codegen`. Do not edit.
#include "attention_grad/gradient.hpp"

namespace cudakern::attention_grad {

const Kernel& attention_grad_plain_kernel() { return plain_kernel(); }

}  // namespace cudakern::attention_grad
