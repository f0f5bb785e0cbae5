// Planning for the variants for a 3 x 3 filter in groups of 8, 16 or 32 channels. Their launches,
// with the optional ones in brackets, are: [stage the input], [pack the filter], the kernel,
// [unstage the output]. They have no run-time arguments.
#pragma once

#include "conv/kernel.hpp"
#include "conv/raster.hpp"
#include "core/driver.hpp"

namespace cudakern::conv {

struct GroupedParams {
  static constexpr int kThreads = 128, kMostBlocksPerSm = 3, kChannels = 64, kTaps = 3;
  static constexpr int kTilePixels = 16, kRingPixels = 512, kChunksAhead = 2;

  const char *in, *filter, *residual;  // all dense, with the channels last
  char* out;
  Affine affine;
  Activation activation;
  bool is_transposed;

  int channels, in_pixels, out_pixels;
  int in_size[2], stride[2], padding[2];
  Raster out_raster;
  cutlass::FastDivmod channel_blocks;
  int block_pixels, chunk_pixels;
};

class GroupedKernel : public ConvKernel {
 public:
  GroupedKernel(DType dtype, int group_width, void (*function)(GroupedParams), int shared_bytes)
      : dtype_(dtype),
        group_width_(group_width),
        shared_bytes_(shared_bytes),
        entry_(function, shared_bytes) {}

 private:
  void accept(const Convolution& convolution) const override;
  std::vector<Arguments> offers(const Convolution&, const Device&) const override { return {{}}; }
  ConvPlan make_plan(const Convolution& convolution, const Device& device,
                     ArgumentReader& arguments, WorkspaceLayout& workspace) const override;

  DType dtype_;
  int group_width_, shared_bytes_;
  Entry entry_;
};

}  // namespace cudakern::conv
