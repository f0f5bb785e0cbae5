// What this build of the library holds, and the GPUs that it serves.
#pragma once

#include "c/status.hpp"
#include "core/problem.hpp"

namespace cudakern::c {

struct Architecture {
  int capability;
  bool has_ptx;
};

// builder/library.py writes these two.
const char* version();
std::vector<Architecture> architectures();

/// Throws Refusal, with the remedy, if the build left the family out.
void require_family(const std::string& family);

/// The described GPU, or else the present one. Throws Refusal if the build has no code for that.
Device target_device(const cudakern_gpu* described, int ordinal);

}  // namespace cudakern::c
