// Planning for the grouped Hopper variants: [pack A], [pack B], the persistent kernel.
//
// Their run-time arguments are cluster_m, cluster_n and swizzle, as in wgmma.hpp.
#pragma once

#include "matmul/tiles.hpp"

namespace cudakern::matmul {

class GroupedKernel : public Kernel {
 public:
  GroupedKernel(Shape shape, void (*function)(GroupedParams), int shared_bytes)
      : shape_(shape), entry_(function, shared_bytes) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Shape shape_;
  Entry entry_;
};

}  // namespace cudakern::matmul
