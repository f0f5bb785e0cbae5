// Generated from templates/transition/composed.cpp.j2 by `python -m codegen`. Do not edit.
#include "transition/transition.hpp"

namespace cudakern::transition {

const Kernel& transition_composed_kernel() { return composed_kernel(); }

}  // namespace cudakern::transition
