#include "c/race.hpp"

#include <chrono>
#include <memory>
#include <mutex>

#include "c/knockout.hpp"
#include "c/status.hpp"
#include "core/driver.hpp"
#include "core/stopwatch.hpp"

namespace cudakern::c {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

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

/// With no `addresses`, the inputs are made up.
Selection fastest(const Query& query, const Selection& incumbent,
                  const std::vector<void*>& addresses, double seconds, cudaStream_t stream) {
  double deadline = now() + seconds;
  std::vector<Selection> field{incumbent};
  std::vector<bool> may_be_slow{false};
  for (const Candidate& candidate : rank(query)) {
    if (deadline - now() < 0.75 * seconds) break;  // planning must leave time to measure
    if (candidate.choice.text() == incumbent.choices[0].text()) continue;
    try {
      field.push_back(select(query, {candidate.choice}));
      may_be_slow.push_back(candidate.is_catch_all);
    } catch (const Refusal&) {  // some limits show only in planning
    }
  }
  if (field.size() == 1) return incumbent;

  std::vector<const Plan*> plans;
  for (const Selection& each : field) plans.push_back(&each.plan);
  Stopwatch stopwatch(query.problem, query.device, plans, addresses.empty());
  Memory scratch = allocate(stopwatch.scratch_bytes());
  stopwatch.load(addresses, scratch.get(), stream);
  auto lap = [&](size_t entrant, int launches) {
    return stopwatch.time({plans[entrant]}, launches)[0] * 1e-6;
  };
  return field[knockout(may_be_slow, {lap, [&] { return deadline - now(); }})];
}

}  // namespace

Selection race(const Query& query, const Selection& incumbent, const std::vector<void*>& addresses,
               double seconds, cudaStream_t stream) {
  static std::mutex racing;  // two races at once would time each other
  std::lock_guard lock(racing);
  check(cudaStreamSynchronize(stream), "earlier work on the stream");

  double deadline = now() + seconds;
  Selection whole =
      fastest(query, incumbent, addresses, incumbent.parts.empty() ? seconds : seconds / 2, stream);
  std::vector<Choice> choices = whole.choices;
  for (size_t i = 0; i < whole.parts.size() && now() < deadline; ++i) {
    const Query& part = whole.parts[i];
    double share = (deadline - now()) / (whole.parts.size() - i);
    choices[1 + i] = fastest(part, select(part, {choices[1 + i]}), {}, share, stream).choices[0];
  }
  return select(query, choices);
}

}  // namespace cudakern::c
