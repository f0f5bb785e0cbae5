// A sweep is one traversal of an image by a grid, in either layout. This plans which thread takes
// which elements. A place is a pixel of a plane, or in NCHW a vector of neighbouring pixels.
//
// A thread keeps the same channels throughout, and takes `width` elements at a time: neighbouring
// channels of one pixel, or neighbouring pixels of one channel. A block has `lanes` threads along
// the channels, and its other threads take other places. The blocks sweep the batch together, so a
// second sweep that runs backwards finds the end of the first one in L2.
#pragma once

#include "batch_norm/norm.hpp"
#include "core/driver.hpp"

namespace cudakern::batch_norm {

constexpr int kThreads = 256, kBlocksPerSm = 2;
constexpr int kMaxThreads = kThreads * kBlocksPerSm;  // of a cluster's block that fills its SM

/// An image by (item, place in the plane, channel). Strides are in bytes.
struct Access {
  char* data;  // null if it is absent
  int64_t item_stride, place_stride, channel_stride;
  int64_t step, wrapping_step;  // to a thread's next place; the second if that passes a plane's end
  /// A crop has no one stride through its plane. A place is then an element, and these are used.
  int64_t size[2], strides[kAxes];
};

struct Sweep {
  int width;  // 1, 4 or 16 bytes' worth
  bool along_channels, has_crops;
  int channels, lanes, channel_blocks;
  int64_t items, places;
  int threads;  // of a block
  // Set by over() or in_clusters().
  int parts;                      // blocks with the same channels
  bool is_clustered;              // they are neighbours, and make a cluster
  int64_t item_step, place_step;  // from one of a thread's iterations to the next
  int iterations, last_places;    // the threads that start before `last_places` make one more
  int prefetches;                 // the iterations whose loads start at once

  static Sweep of(const Norm& norm);
  Sweep over(const Device& device) const;
  Sweep in_clusters(int threads, int lanes, int parts) const;

  constexpr int block_places() const { return threads / lanes; }
  constexpr int block_channels() const { return along_channels ? lanes * width : 1; }
  constexpr int all_lanes() const { return along_channels ? channels / width : channels; }
  LaunchShape launch() const {
    return {unsigned(parts * channel_blocks), unsigned(threads), unsigned(is_clustered ? parts : 1),
            true};
  }
  /// The estimated time of all the norm's launches.
  double microseconds(const Norm& norm, const Device& device) const;
  Access access(const Norm::Slot& slot, const Call& call, bool backwards = false) const;
};

/// For the kernels that add up each channel's parts. A block has `lanes` channels.
struct Parts {
  const void* data;  // (part, channel)
  int count, channels, lanes;

  static constexpr int kThreads = 512;
  static Parts of(int64_t count, int channels);
  LaunchShape launch() const { return {unsigned(ceil_div(channels, lanes)), kThreads, 1, true}; }
};

Launches plan_forward(const Norm& norm, const Device& device);
Launches plan_backward(const Norm& norm, const Device& device);

}  // namespace cudakern::batch_norm
