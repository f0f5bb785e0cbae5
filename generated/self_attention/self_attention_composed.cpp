// Generated from templates/self_attention/composed.cpp.j2 by `python -m codegen`. Do not edit.
#include "self_attention/layer.hpp"

namespace cudakern::self_attention {

const Kernel& self_attention_composed_kernel() { return composed_kernel(); }

}  // namespace cudakern::self_attention
