// The variants that launch mix.cuh's kernels. A mix's inputs are (x, lam, permutation), and its
// numbers (lam, 1 - lam, scale, offset), of which the first two serve where `lam` is absent.
#pragma once

#include "pointwise/map.hpp"

namespace cudakern::pointwise {

constexpr int kMixTurns = 3, kMixBlocks = 4;  // chunks a thread, and blocks an SM
constexpr int kLinkThreads = 1024, kMostLinkedInBlock = 4 * kLinkThreads;

/// One value for each sample.
struct Column {
  const char* address;
  int64_t pitch;  // in bytes
  int dtype;
};

/// For each sample, the samples that took it as their partner, as a list in rising order.
struct Takers {
  int *first, *next;  // -1 ends a list
};

struct MixParams {
  Operand out, x;  // within one sample
  int64_t out_pitch;
  Column rows;  // x's samples, or their classes
  Column lam, permutation;
  Takers takers;
  int64_t first, classes;
  int count, samples, slices;
  int lane_bits;    // a sample has 2^lane_bits of a block's threads
  int unit;         // a sample's chunks start at a multiple of so many bytes
  unsigned groups;  // of samples that share a block
  Number numbers[4];
};

struct LinkParams {
  Column permutation;
  Takers takers, unordered;
  int samples;
  int first_phase, last_phase;
};

/// One instantiation of a kernel.
struct MixInstance {
  Operation operation;
  std::optional<DType> input;  // none for classes, which may have any integer type
  const Entry* entry;
};

/// mixup, its labels and its gradient, for one output type.
class MixKernel : public UntunedKernel {
 public:
  MixKernel(DType dtype, std::vector<MixInstance> instances)
      : dtype_(dtype), instances_(std::move(instances)) {}

 private:
  Launches launches(const Problem& problem, const Device& device) const override;

  DType dtype_;
  std::vector<MixInstance> instances_;
};

/// The kernel that makes Takers.
const Entry& link_entry();

}  // namespace cudakern::pointwise
