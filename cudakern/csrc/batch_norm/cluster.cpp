#include "batch_norm/cluster.hpp"

#include "sm90/occupancy.hpp"

namespace cudakern::batch_norm {
namespace {

constexpr int kSectorBytes = 32;

Norm accepted(const Problem& problem, const Device& device) {
  Norm norm = analyse(problem);
  if (!norm.has_totals()) throw Refusal("is for a pass that adds up each channel");
  int64_t bytes = norm.shape().elements() * norm.shape().element_bytes;
  if (bytes == 0 || bytes > device.l2_bytes) throw Refusal("needs a tensor that fits in L2");
  return norm;
}

Sweep sweep_of(const Norm& norm, const Arguments& arguments) {
  Sweep whole = Sweep::of(norm);
  ArgumentReader reader(arguments);
  int lanes = reader.take("lanes", 1, whole.along_channels ? kMaxClusterLanes : 1);
  int size = reader.take("cluster", 1, kMaxClusterBlocks);
  int threads = reader.take("threads", kThreads, kMaxThreads);
  reader.finish();
  if (threads % kThreads) throw Refusal("takes 256 or 512 threads");
  return whole.in_clusters(threads, lanes, size);
}

}  // namespace

std::vector<Arguments> ClusterKernel::candidates(const Problem& problem,
                                                 const Device& device) const {
  Norm norm = accepted(problem, device);
  Sweep whole = Sweep::of(norm);
  int lane_bytes = whole.width * norm.shape().element_bytes;
  int most_lanes = whole.along_channels ? kMaxClusterLanes : 1;
  int fewest_lanes = std::clamp(kSectorBytes / lane_bytes, 1, most_lanes);
  // More than one wave of blocks only adds waiting, and far fewer leave the GPU idle.
  std::multimap<unsigned, Arguments> by_blocks;
  for (int lanes = fewest_lanes; lanes <= most_lanes; lanes *= 2) {
    for (int threads : {kThreads, kMaxThreads}) {
      for (int size = 1; size <= kMaxClusterBlocks; ++size) {
        Sweep sweep = whole.in_clusters(threads, lanes, size);
        bool is_busy = sweep.items * sweep.places >= size * sweep.block_places();
        bool fits =
            sweep.channel_blocks <= kMaxThreads / threads * sm90::resident_clusters(device, size);
        if ((size == 1 && threads == kThreads) || (is_busy && fits)) {
          by_blocks.insert(
              {sweep.launch().blocks, {{"lanes", lanes}, {"cluster", size}, {"threads", threads}}});
        }
      }
    }
    if (lanes >= whole.all_lanes()) break;
  }
  unsigned enough = std::min<unsigned>(by_blocks.rbegin()->first, device.sm_count) / 3;
  std::vector<Arguments> found;
  for (const auto& [blocks, arguments] : by_blocks) {
    if (blocks > enough) found.push_back(arguments);
  }
  return found;
}

double ClusterKernel::estimate(const Problem& problem, const Device& device,
                               const Arguments& arguments) const {
  Norm norm = accepted(problem, device);
  return sweep_of(norm, arguments).microseconds(norm, device);
}

Launches ClusterKernel::plan(const Problem& problem, const Device& device,
                             const Arguments& arguments) const {
  Norm norm = accepted(problem, device);
  return planner_(norm, sweep_of(norm, arguments));
}

}  // namespace cudakern::batch_norm
