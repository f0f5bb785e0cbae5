// Plans the shortlist, allocates the stopwatch's scratch memory, and shares out the time limit.
#include "c/tune.hpp"

#include <memory>
#include <mutex>

#include "c/status.hpp"
#include "core/autotune.hpp"
#include "core/driver.hpp"
#include "core/stopwatch.hpp"

namespace cudakern::c {
namespace {

using Memory = std::unique_ptr<void, decltype(&cudaFree)>;

Memory allocate(int64_t bytes) {
  void* memory = nullptr;
  cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw OutOfMemory("measuring needs " + std::to_string(bytes) + " bytes of free GPU memory");
  }
  check(status, "cudaMalloc");
  return {memory, cudaFree};
}

/// With no `addresses`, the inputs are random.
Selection fastest(const Selection& incumbent, const std::vector<void*>& addresses, double seconds,
                  cudaStream_t stream) {
  const Query& query = incumbent.query;
  double deadline = steady_seconds() + seconds;
  Effort effort = seconds < kFullEffort.seconds ? kAutoEffort : kFullEffort;
  effort.seconds = seconds;
  effort.calls = 0;

  std::vector<Selection> candidates{incumbent};
  std::vector<Candidate> ranked = ranking(query);
  for (size_t index : shortlist(ranked, effort)) {
    if (deadline - steady_seconds() < 0.75 * seconds) break;  // planning must leave time to measure
    Choice choice = Choice::of(ranked[index]);
    if (choice.text() == incumbent.choice.text()) continue;
    try {
      candidates.push_back(select(query, {choice}));
    } catch (const Refusal&) {  // some limits show only in planning
    }
  }
  if (candidates.size() == 1) return incumbent;

  std::vector<const Plan*> plans;
  for (const Selection& each : candidates) plans.push_back(&each.plan);
  Stopwatch stopwatch(query.problem, query.device, plans, addresses.empty());
  Memory scratch = allocate(stopwatch.scratch_bytes());
  stopwatch.load(addresses, scratch.get(), stream);
  auto timer = [&](const std::vector<size_t>& indices, int launches) {
    std::vector<const Plan*> timed;
    for (size_t index : indices) timed.push_back(plans[index]);
    return stopwatch.time(timed, launches);
  };
  double limit = deadline - steady_seconds();
  return candidates[successive_halving(plans.size(), effort, timer, steady_seconds, limit)];
}

/// The choices of the fastest candidate, and then those of each of its parts, tuned in the same
/// way.
std::vector<Choice> tuned_choices(const Selection& incumbent, const std::vector<void*>& addresses,
                                  double seconds, cudaStream_t stream) {
  if (seconds <= 0) return incumbent.choices();
  double deadline = steady_seconds() + seconds;
  Selection whole =
      fastest(incumbent, addresses, incumbent.parts.empty() ? seconds : seconds / 2, stream);
  std::vector<Choice> choices{whole.choice};
  for (size_t i = 0; i < whole.parts.size(); ++i) {
    double share = (deadline - steady_seconds()) / (whole.parts.size() - i);
    for (const Choice& each : tuned_choices(whole.parts[i], {}, share, stream)) {
      choices.push_back(each);
    }
  }
  return choices;
}

}  // namespace

Selection tune(const Selection& incumbent, const std::vector<void*>& addresses, double seconds,
               cudaStream_t stream) {
  static std::mutex mutex;  // two runs at once would disturb each other's timings
  std::lock_guard lock(mutex);
  check(cudaStreamSynchronize(stream), "earlier work on the stream");
  return select(incumbent.query, tuned_choices(incumbent, addresses, seconds, stream));
}

}  // namespace cudakern::c
