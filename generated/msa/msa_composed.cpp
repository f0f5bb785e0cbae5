// Generated from templates/msa/composed.cpp.j2 by `python -m codegen`. Do not edit.
#include "msa/msa.hpp"

namespace cudakern::msa {

const Kernel& msa_composed_kernel() { return composed_kernel(); }

}  // namespace cudakern::msa
