// Generated from templates/projection/composed.cpp.j2 by `python -m codegen`. Do not edit.
#include "projection/projection.hpp"

namespace cudakern::projection {

const Kernel& projection_composed_kernel() { return composed_kernel(); }

}  // namespace cudakern::projection
