#include "batch_norm/cluster.hpp"

namespace cudakern::batch_norm {
namespace {

constexpr int kMostLanes = 32;  // a block then has a thread for each of its channels
constexpr int kSectorBytes = 32;

Norm accepted(const Problem& problem, const Device& device) {
  Norm norm = analyse(problem);
  if (!norm.has_totals()) throw Refusal("is for a pass that adds up each channel");
  int64_t bytes = norm.shape().elements() * norm.shape().element_bytes;
  if (bytes == 0 || bytes > device.l2_bytes) throw Refusal("needs a tensor that fits in L2");
  return norm;
}

}  // namespace

std::vector<Arguments> ClusterKernel::candidates(const Problem& problem,
                                                 const Device& device) const {
  Norm norm = accepted(problem, device);
  Sweep whole = Sweep::of(norm);
  int lane_bytes = whole.width * norm.shape().element_bytes;
  int most_lanes = whole.along_channels ? kMostLanes : 1;
  int fewest_lanes = std::clamp(kSectorBytes / lane_bytes, 1, most_lanes);
  // More blocks than fill the GPU once only add to the waiting, and far fewer leave it idle.
  std::multimap<unsigned, Arguments> by_blocks;
  for (int lanes = fewest_lanes; lanes <= most_lanes; lanes *= 2) {
    for (int size = 1; size <= kMostClusterBlocks; size *= 2) {
      Sweep sweep = whole.in_clusters(lanes, size);
      unsigned blocks = sweep.launch().blocks;
      bool is_busy = sweep.items * sweep.places >= size * sweep.block_places();
      if (size == 1 || (is_busy && int(blocks) <= kBlocksPerSm * device.sm_count))
        by_blocks.insert({blocks, {{"lanes", lanes}, {"cluster", size}}});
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

Launches ClusterKernel::plan(const Problem& problem, const Device& device,
                             const Arguments& arguments) const {
  Norm norm = accepted(problem, device);
  Sweep whole = Sweep::of(norm);
  ArgumentReader reader(arguments);
  int lanes = reader.take("lanes", 1, whole.along_channels ? kMostLanes : 1);
  int size = reader.take("cluster", 1, kMostClusterBlocks);
  reader.finish();
  if (size & (size - 1)) throw Refusal("takes a cluster of 1, 2, 4 or 8 blocks");
  return planner_(norm, whole.in_clusters(lanes, size));
}

}  // namespace cudakern::batch_norm
