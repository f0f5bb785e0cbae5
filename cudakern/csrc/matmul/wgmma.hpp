// Planning for the Hopper variants: [packs], the persistent kernel, [reduce].
//
// Their run-time arguments:
//   swap                  1 exchanges A and B, which turns the tile on its side
//   cluster_m, cluster_n  the cluster's shape, in blocks
//   split                 the number of pieces of K that separate blocks sum
//   raster                tiles are visited in bands of rows (0) or of columns (1)
//   swizzle               a band's width, in clusters
//   transpose             1 transposes each stage of B in shared memory, instead of packing B
#pragma once

#include "matmul/tiles.hpp"

namespace cudakern::matmul {

class WgmmaKernel : public Kernel {
 public:
  WgmmaKernel(Shape shape, void (*function)(WgmmaParams), int shared_bytes)
      : shape_(shape), entry_(function, shared_bytes) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Shape shape_;
  Entry entry_;
};

}  // namespace cudakern::matmul
