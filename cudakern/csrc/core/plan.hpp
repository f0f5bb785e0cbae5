// The core's entry points: summarise a problem, rank its candidates, plan one, and run the plan.
#pragma once

#include "core/registry.hpp"

namespace cudakern {

/// Throws Refusal if the build has no such variant.
const Variant& variant_named(const std::string& name);

/// The problem as the families get it. NVIDIA_TF32_OVERRIDE=0 forbids TF32 whatever a program asks
/// for, as in cuBLAS and cuDNN. It is read once, so that no key or plan goes out of date.
Problem with_tf32_override(Problem problem);

Traits traits(const std::string& op, const Problem& problem);

/// A variant with one set of run-time arguments.
struct Candidate {
  std::string variant;
  Arguments arguments;
  double microseconds;  // by the cost model
};

/// The cost model's microseconds for one of a variant's candidates.
double estimate(const std::string& variant, const Problem& problem, const Device& device,
                const Arguments& arguments);

/// The candidates of all of an op's built variants, by estimate, then by name and arguments.
std::vector<Candidate> rank(const std::string& op, const Problem& problem, const Device& device);

/// By name, why each of an op's built variants that has no candidates refuses the problem.
std::map<std::string, std::string> refusals(const std::string& op, const Problem& problem,
                                            const Device& device);

class Plan;

/// Chooses and plans a problem of another family, for a Composite variant.
using Delegate = std::function<Plan(const std::string& op, const Problem& problem)>;

/// A variant bound to a problem, a device and arguments.
class Plan {
 public:
  /// Throws Refusal if the variant does not accept them.
  Plan(const std::string& variant, const Problem& problem, const Device& device,
       const Arguments& arguments, const Delegate& delegate);

  int64_t workspace_bytes() const { return launches_.workspace_bytes; }
  /// The least that must be allocated for the output, which may be a little more than it holds.
  int64_t output_bytes() const { return output_bytes_; }

  /// Enqueues the launches and does not wait. The caller's current device is left as it was.
  void run(void* const* tensors, size_t count, void* workspace, cudaStream_t stream) const;

  /// The same without run()'s checks, for a caller that has made them, such as an enclosing plan.
  void enqueue(const Call& call) const;

 private:
  std::string variant_;
  int ordinal_;
  std::vector<int> alignments_;  // 0 where a tensor is absent or empty
  Launches launches_;
  int64_t output_bytes_ = 0;
};

}  // namespace cudakern
