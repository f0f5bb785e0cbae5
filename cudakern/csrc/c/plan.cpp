// The C functions that apply to any op's plan: making, running, choosing and tuning.
#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "c/build.hpp"
#include "c/request.hpp"
#include "c/tune.hpp"
#include "core/driver.hpp"

using namespace cudakern;
using namespace cudakern::c;

struct cudakern_plan {
  Signature signature;
  Query query;
  std::vector<std::string> candidates;
  std::optional<Selection> selection;  // none if there is nothing to write
  std::string choice;

  void adopt(Selection chosen) {
    choice = chosen.text();
    selection = std::move(chosen);
  }

  int64_t output_bytes() const { return query.problem.tensors.back()->span_bytes(); }

  /// A variant may use the output as scratch, and a little beyond its end. The caller has not
  /// allocated that, so such an output, which is dense, is written after the workspace and copied.
  bool moves_output() const { return selection->plan.output_bytes() > output_bytes(); }

  int64_t moved_output_offset() const {
    return round_up(selection->plan.workspace_bytes(), CUDAKERN_WORKSPACE_ALIGNMENT);
  }

  int64_t workspace_bytes() const {
    if (!selection) return 0;
    return moves_output() ? moved_output_offset() + selection->plan.output_bytes()
                          : selection->plan.workspace_bytes();
  }

  void require_present() const {
    CUDAKERN_REQUIRE(query.device.ordinal >= 0,
                     "the plan is for a described GPU; make one with `described` NULL");
  }
};

namespace {

bool has_work(const Problem& problem) {
  return std::any_of(problem.tensors.begin(), problem.tensors.end(), [](const auto& tensor) {
    return tensor && tensor->written && tensor->span_bytes();
  });
}

Extent checked_workspace(const cudakern_plan& plan, void* workspace, size_t bytes) {
  Extent extent{reinterpret_cast<uintptr_t>(workspace), uint64_t(plan.workspace_bytes())};
  if (!extent.bytes) return {};
  CUDAKERN_REQUIRE(workspace && bytes >= extent.bytes,
                   "workspace " +
                       (workspace ? "has " + std::to_string(bytes) + " bytes" : "is NULL") +
                       "; the plan needs " + std::to_string(extent.bytes) + " bytes");
  CUDAKERN_REQUIRE(extent.first % CUDAKERN_WORKSPACE_ALIGNMENT == 0,
                   "workspace is misaligned; its address must be a multiple of " +
                       std::to_string(CUDAKERN_WORKSPACE_ALIGNMENT));
  return extent;
}

}  // namespace

cudakern_status cudakern::c::make_plan(const char* function, cudakern_plan** plan,
                                       const cudakern_gpu* described, const char* family,
                                       size_t slots,
                                       const std::function<void(Request&)>& describe) {
  return guarded(function, [&] {
    CUDAKERN_REQUIRE(plan, "plan is NULL; it must point to where the plan is to go");
    *plan = nullptr;
    require_family(family);
    Request request{{std::vector<std::optional<Tensor>>(slots)}, {{}, slots}};
    auto citing_tensors = [&](auto step) {
      try {
        step();
      } catch (const std::invalid_argument& error) {
        std::string given = request.signature.text();
        throw std::invalid_argument(error.what() + (given.empty() ? "" : " (given " + given + ")"));
      }
    };
    citing_tensors([&] {
      describe(request);
      traits(family, request.problem);  // the core's checks
    });
    auto made = std::make_unique<cudakern_plan>();
    made->signature = request.signature;
    made->query = {family, request.problem, target_device(described, request.signature.ordinal)};
    if (has_work(request.problem)) {
      std::vector<Candidate> ranked = ranking(made->query);
      for (const Candidate& each : ranked) made->candidates.push_back(Choice::of(each).text());
      // A composite variant's parts check the tensors that only they read.
      citing_tensors([&] { made->adopt(select_default(made->query, ranked)); });
    }
    *plan = made.release();
  });
}

void cudakern_destroy(cudakern_plan* plan) { delete plan; }

size_t cudakern_workspace_bytes(const cudakern_plan* plan) {
  return plan ? plan->workspace_bytes() : 0;
}

cudakern_status cudakern_run(const cudakern_plan* plan, const DLTensor* const* tensors,
                             size_t count, void* workspace, size_t workspace_bytes,
                             cudakern_stream stream) {
  return guarded(__func__, [&] {
    CUDAKERN_REQUIRE(plan, "plan is NULL");
    Extent scratch = checked_workspace(*plan, workspace, workspace_bytes);
    Binding binding = plan->signature.bind(tensors, count, scratch);
    plan->require_present();
    if (!plan->selection) return;

    int ordinal = plan->query.device.ordinal;
    DeviceScope scope(ordinal);
    plan->signature.check_accessible(binding, scratch, stream);
    Call call{binding.addresses.data(), static_cast<char*>(workspace), stream, ordinal};
    if (!plan->moves_output()) return plan->selection->plan.enqueue(call);
    void* moved = call.workspace + plan->moved_output_offset();
    void* out = std::exchange(binding.addresses.back(), moved);
    plan->selection->plan.enqueue(call);
    check(cudaMemcpyAsync(out, moved, plan->output_bytes(), cudaMemcpyDefault, stream),
          "copying the output");
  });
}

const char* cudakern_choice(const cudakern_plan* plan) { return plan ? plan->choice.c_str() : ""; }

const char* cudakern_candidate_at(const cudakern_plan* plan, size_t index) {
  return plan && index < plan->candidates.size() ? plan->candidates[index].c_str() : nullptr;
}

cudakern_status cudakern_choose(cudakern_plan* plan, const char* choice) {
  return guarded(__func__, [&] {
    CUDAKERN_REQUIRE(plan, "plan is NULL");
    CUDAKERN_REQUIRE(choice, "choice is NULL");
    if (plan->selection) plan->adopt(select(plan->query, parse_choices(choice)));
  });
}

cudakern_status cudakern_tune(cudakern_plan* plan, const DLTensor* const* tensors, size_t count,
                              double seconds, cudakern_stream stream) {
  return guarded(__func__, [&] {
    CUDAKERN_REQUIRE(plan, "plan is NULL");
    CUDAKERN_REQUIRE(seconds > 0 && std::isfinite(seconds),
                     "seconds is " + std::to_string(seconds) + "; it must be finite, and over 0");
    Binding binding = plan->signature.bind(tensors, count, {});
    plan->require_present();
    if (!plan->selection) return;

    DeviceScope scope(plan->query.device.ordinal);
    CUDAKERN_REQUIRE(!is_capturing(stream), "stream is capturing a graph; tune before that");
    plan->signature.check_accessible(binding, {}, stream);
    if (!plan->signature.numbers.empty()) return;  // the stopwatch takes only the GPU's memory
    plan->adopt(tune(*plan->selection, binding.addresses, seconds, stream));
  });
}
