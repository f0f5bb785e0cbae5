// Generated from templates/activation_grad/streaming.cpp.j2 by `python -m codegen`. Do not edit.
#include "activation_grad/gradient.hpp"

namespace cudakern::activation_grad {

const Kernel& activation_grad_pointwise_kernel() { return pointwise_kernel(); }

}  // namespace cudakern::activation_grad
