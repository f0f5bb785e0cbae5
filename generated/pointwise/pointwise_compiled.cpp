// Generated from templates/pointwise/compiled.cpp.j2 by `python -m codegen`. Do not edit.
#include "pointwise/map.hpp"

namespace cudakern::pointwise {

const Kernel& pointwise_compiled_kernel() { return compiled_kernel(); }

}  // namespace cudakern::pointwise
