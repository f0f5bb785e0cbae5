// Generated from templates/trimul_grad/streaming.cpp.j2 by `python -m codegen`. Do not edit.
#include "trimul_grad/composed.hpp"

namespace cudakern::trimul_grad {

const Kernel& trimul_grad_composed_kernel() { return composed_kernel(); }

}  // namespace cudakern::trimul_grad
