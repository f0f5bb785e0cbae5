// Generated from templates/batch_norm/streaming.cpp.j2 by `python -m codegen`. Do not edit.
#include "batch_norm/norm.hpp"

namespace cudakern::batch_norm {

const Kernel& batch_norm_sweep_kernel() { return sweep_kernel(); }

}  // namespace cudakern::batch_norm
