// Plans the Hopper variants. A plan packs operands if it must, launches the persistent kernel, and
// reduces the partial sums if K is split.
//
// Their run-time arguments:
//   swap                  1 exchanges A and B, and so computes the transposed product
//   cluster_m, cluster_n  the cluster's shape, in blocks
//   cluster_k             its layers, which divide K and add their sums in shared memory
//   split                 the number of pieces of K that separate clusters sum
//   raster                tiles are visited in bands of rows (0) or of columns (1)
//   swizzle               a band's width, in clusters
//   narrow                1 narrows the tile, if that shortens the busiest block's work
//   transpose             1 transposes each stage of B in shared memory, instead of packing B
//   split_terms           1 splits each stage of B into its TF32 terms there, instead of packing B
#pragma once

#include "core/rounding.hpp"
#include "matmul/tiles.hpp"

namespace cudakern::matmul {

class WgmmaKernel : public Sm90Kernel {
 public:
  WgmmaKernel(Shape shape, void (*function)(WgmmaParams), int shared_bytes)
      : Sm90Kernel(shape, function, shared_bytes) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  sm90::Counts counts(const Problem& problem, const Device& device,
                      const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;
};

/// The variants that read a float32 operand. It must be their A, so that decides `swap`.
class RoundingKernel : public WgmmaKernel, public ReadsFloat32 {
 public:
  RoundingKernel(Shape shape, void (*function)(WgmmaParams), int shared_bytes)
      : WgmmaKernel(shape, function, shared_bytes) {
    shape_.rounds_a = true;
  }
};

}  // namespace cudakern::matmul
