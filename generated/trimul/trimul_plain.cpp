// Generated from templates/trimul/plain.cpp.j2 by `python -m codegen`. Do not edit.
#include "trimul/plain.hpp"

namespace cudakern::trimul {

const Kernel& trimul_plain_kernel() { return plain_kernel(); }

}  // namespace cudakern::trimul
