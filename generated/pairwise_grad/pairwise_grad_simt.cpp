// Generated from templates/pairwise_grad/streaming.cpp.j2 by `python -m codegen`. Do not edit.
#include "pairwise_grad/gradient.hpp"

namespace cudakern::pairwise_grad {

const Kernel& pairwise_grad_simt_kernel() { return simt_kernel(); }

}  // namespace cudakern::pairwise_grad
