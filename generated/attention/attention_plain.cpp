// Generated from templates/attention/plain.cpp.j2 by `python -m codegen`. Do not edit.
#include "attention/attention.hpp"

namespace cudakern::attention {

const Kernel& attention_plain_kernel() { return plain_kernel(); }

}  // namespace cudakern::attention
