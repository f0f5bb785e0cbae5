// The core's entry points: ask a family or a variant about a problem, plan it, run it.
#pragma once

#include "core/registry.hpp"

namespace cudakern {

Traits traits(const std::string& op, const Problem& problem);

/// One variant's answer to a problem: the arguments to try, or why there are none.
struct Offer {
  std::vector<Arguments> candidates;
  std::string refusal;
};

/// The answer of each of an op's built variants, by name.
std::map<std::string, Offer> survey(const std::string& op, const Problem& problem,
                                    const Device& device);

/// A variant bound to a problem, a device and arguments.
class Plan {
 public:
  /// Throws Refusal if the variant does not accept them.
  Plan(const std::string& variant, const Problem& problem, const Device& device,
       const Arguments& arguments);

  int64_t workspace_bytes() const { return launches_.workspace_bytes; }

  /// Enqueues the launches and does not wait. The caller's current device is left as it was.
  void run(const std::vector<void*>& tensors, void* workspace, cudaStream_t stream) const;

 private:
  std::string variant_;
  int ordinal_;
  std::vector<int> alignments_;  // 0 where a tensor is absent or empty
  Launches launches_;
};

}  // namespace cudakern
