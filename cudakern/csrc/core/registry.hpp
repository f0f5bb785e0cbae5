// The table of variants. generated/registry.cpp fills it.
#pragma once

#include <algorithm>

#include "core/kernel.hpp"

namespace cudakern {

struct Variant {
  std::string name;
  std::string op;
  std::string architecture;  // "sm90" runs on Hopper alone, "portable" on every supported GPU
  std::vector<std::string> dtypes;
  std::vector<int> tile;
  std::string schedule;
  int stages;
  int shared_bytes;
  const Kernel& (*kernel)();  // a weak symbol: null when the build left the variant out
};

struct Family {
  std::string op;
  Traits (*traits)(const Problem&);  // weak too
};

const std::vector<Variant>& variants();
const std::vector<Family>& families();

inline bool is_built(const std::string& op) {
  auto is_it = [&](const Family& family) { return family.op == op && family.traits; };
  return std::any_of(families().begin(), families().end(), is_it);
}

/// The architectures, source digests and ptxas reports of this build, as JSON.
const char* build_record();

}  // namespace cudakern
