// Looks variants up in the registry, ranks their candidates, and checks and runs their plans.
#include "core/plan.hpp"

#include <cstdlib>
#include <string_view>
#include <tuple>

#include "core/arguments.hpp"
#include "core/composite.hpp"
#include "core/driver.hpp"
#include "core/rounding.hpp"

namespace cudakern {
namespace {

void check_device(const Variant& variant, const Device& device) {
  if (variant.architecture != "portable" &&
      variant.architecture != "sm" + std::to_string(device.capability)) {
    throw Refusal("runs on " + variant.architecture + ", and " + device.name + " is sm" +
                  std::to_string(device.capability));
  }
  if (variant.shared_bytes > device.shared_bytes_per_block) {
    throw Refusal("needs " + std::to_string(variant.shared_bytes) +
                  " bytes of shared memory, and " + device.name + " allows " +
                  std::to_string(device.shared_bytes_per_block));
  }
}

/// A problem as each variant gets it.
class Posed {
 public:
  explicit Posed(const Problem& given) : given_(with_tf32_override(given)), rounding_(given_) {}

  const RoundingPass& rounding() const { return rounding_; }

  bool is_rounded_for(const Kernel& kernel) const {
    return rounding_.is_needed() && !dynamic_cast<const ReadsFloat32*>(&kernel);
  }

  const Problem& problem(const Kernel& kernel) const {
    return is_rounded_for(kernel) ? rounding_.problem() : given_;
  }

  std::vector<Arguments> candidates(const Variant& variant, const Device& device) const {
    check_device(variant, device);
    return variant.kernel().candidates(problem(variant.kernel()), device);
  }

  double estimate(const Kernel& kernel, const Device& device, const Arguments& arguments) const {
    return kernel.estimate(problem(kernel), device, arguments) +
           (is_rounded_for(kernel) ? rounding_.microseconds(device) : 0);
  }

 private:
  Problem given_;
  RoundingPass rounding_;
};

}  // namespace

const Variant& variant_named(const std::string& name) {
  for (const Variant& variant : variants()) {
    if (variant.name == name && variant.kernel) return variant;
  }
  throw Refusal("is not in this build");
}

Problem with_tf32_override(Problem problem) {
  static const bool is_forbidden = [] {
    const char* value = std::getenv("NVIDIA_TF32_OVERRIDE");
    return value && std::string_view(value) == "0";
  }();
  if (is_forbidden) problem.options.erase("tf32");
  return problem;
}

Traits traits(const std::string& op, const Problem& problem) {
  for (const Family& family : families()) {
    if (family.op != op || !family.traits) continue;
    RoundingPass rounding(with_tf32_override(problem));
    Traits found = family.traits(rounding.problem());
    if (rounding.is_needed()) found["rounded"] = int64_t(option(problem, "rounded"));
    return found;
  }
  throw std::invalid_argument("op " + op + " is not in this build");
}

double estimate(const std::string& variant, const Problem& problem, const Device& device,
                const Arguments& arguments) {
  return Posed(problem).estimate(variant_named(variant).kernel(), device, arguments);
}

std::vector<Candidate> rank(const std::string& op, const Problem& problem, const Device& device) {
  Posed posed(problem);
  std::vector<Candidate> ranking;
  for (const Variant& variant : variants()) {
    if (variant.op != op || !variant.kernel) continue;
    std::vector<Arguments> offered;
    try {
      offered = posed.candidates(variant, device);
    } catch (const Refusal&) {  // refusals() reports it
    }
    for (Arguments& arguments : offered) {
      double microseconds = posed.estimate(variant.kernel(), device, arguments);
      ranking.push_back({variant.name, std::move(arguments), microseconds});
    }
  }
  std::stable_sort(ranking.begin(), ranking.end(), [](const Candidate& a, const Candidate& b) {
    return std::tie(a.microseconds, a.variant, a.arguments) <
           std::tie(b.microseconds, b.variant, b.arguments);
  });
  return ranking;
}

std::map<std::string, std::string> refusals(const std::string& op, const Problem& problem,
                                            const Device& device) {
  Posed posed(problem);
  std::map<std::string, std::string> reasons;
  for (const Variant& variant : variants()) {
    if (variant.op != op || !variant.kernel) continue;
    try {
      posed.candidates(variant, device);
    } catch (const Refusal& refusal) {
      reasons[variant.name] = refusal.what();
    }
  }
  return reasons;
}

Plan::Plan(const std::string& name, const Problem& given, const Device& device,
           const Arguments& arguments, const Delegate& delegate)
    : variant_(name), ordinal_(device.ordinal) {
  const Variant& variant = variant_named(name);
  check_device(variant, device);
  Posed posed(given);
  const Problem& problem = posed.problem(variant.kernel());
  if (auto* composite = dynamic_cast<const Composite*>(&variant.kernel()); composite && delegate) {
    Composition composition = composite->compose(problem, device, arguments, delegate);
    launches_ = std::move(composition.launches);
    output_bytes_ = composition.output_bytes;
  } else {
    launches_ = variant.kernel().plan(problem, device, arguments);
  }
  if (posed.is_rounded_for(variant.kernel()))
    launches_ = posed.rounding().before(std::move(launches_));
  for (const auto& tensor : given.tensors) {
    alignments_.push_back(tensor && tensor->span_bytes() ? tensor->alignment : 0);
  }
}

void Plan::run(void* const* tensors, size_t count, void* workspace, cudaStream_t stream) const {
  if (ordinal_ < 0) throw std::invalid_argument(variant_ + ": planned for a described device");
  if (count != alignments_.size() || (workspace_bytes() && !workspace)) {
    throw std::invalid_argument(variant_ + ": a tensor or the workspace is missing");
  }
  for (size_t i = 0; i < count; ++i) {
    auto address = reinterpret_cast<uintptr_t>(tensors[i]);
    if (alignments_[i] && (address == 0 || (address & (alignments_[i] - 1)))) {
      throw std::invalid_argument(variant_ + ": tensor " + std::to_string(i) +
                                  " has no memory, or is less aligned than planned");
    }
  }
  DeviceScope scope(ordinal_);
  enqueue({tensors, static_cast<char*>(workspace), stream, ordinal_});
}

void Plan::enqueue(const Call& call) const {
  try {
    launches_.enqueue(call);
  } catch (const CudaError& error) {
    throw CudaError(variant_ + ": " + error.what());
  }
}

}  // namespace cudakern
