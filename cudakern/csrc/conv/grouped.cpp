#include "conv/grouped.hpp"

#include <cmath>

#include "conv/cost.hpp"
#include "conv/filter.hpp"
#include "conv/staging.hpp"

namespace cudakern::conv {
namespace {

using Params = GroupedParams;

constexpr int kLongestChunk = 64;
constexpr int kReservedSharedBytes = 1024;  // for each block, by the driver
/// An SM's time for 16 pixels by 16 channels, for each 16 channels that they read.
constexpr double kTileUs = 0.024;

/// How far the filter's corner moves through the input's pixels, from one output to the next.
struct CornerSteps {
  int64_t along_row, to_next_row, to_next_item;

  explicit CornerSteps(const Convolution& c) : along_row(c.axes[0].stride) {
    int64_t across = (c.out.size[0] - 1) * along_row, down = c.axes[1].stride * c.in.size[0];
    to_next_row = down - across;
    to_next_item = c.in.plane() - (c.out.size[1] - 1) * down - across;
  }
};

/// The most pixels of the input that the ring must hold for so many consecutive outputs.
int64_t span_of(const Convolution& c, int64_t outputs) {
  auto [along_row, to_next_row, to_next_item] = CornerSteps(c);
  to_next_row = std::max(to_next_row, along_row),
  to_next_item = std::max(to_next_item, to_next_row);
  int64_t steps = outputs - 1, window = (Params::kTaps - 1) * c.in.size[0] + Params::kTaps;
  return steps * along_row + ceil_div(steps, c.out.size[0]) * (to_next_row - along_row) +
         ceil_div(steps, c.out.plane()) * (to_next_item - to_next_row) + window +
         Params::kTilePixels;  // pixels are loaded so many at a time
}

/// 0 if the ring is too short even for one tile a chunk.
int chunk_pixels(const Convolution& c) {
  int pixels = kLongestChunk;
  while (pixels > 0 && span_of(c, (Params::kChunksAhead + 1) * pixels) > Params::kRingPixels)
    pixels -= Params::kTilePixels;
  return pixels;
}

}  // namespace

void GroupedKernel::accept(const Convolution& c) const {
  if (c.dtype != dtype_)
    throw Refusal("takes " + dtype_name(dtype_) + ", not " + dtype_name(c.dtype));
  if (c.group_in() != group_width_ || c.group_out() != group_width_ || c.in.channels % 16) {
    throw Refusal("takes groups of " + std::to_string(group_width_) +
                  " channels in and out, and a multiple of 16 in all");
  }
  for (const Axis& axis : {c.axes[0], c.axes[1]}) {
    if (c.dims != 2 || axis.taps != Params::kTaps || axis.dilation != 1)
      throw Refusal("takes a filter of 3 x 3, not dilated");
    if (c.pass == Pass::weight_grad || (c.is_transposed() && axis.stride != 1))
      throw Refusal("computes another pass");
  }
  check_counts(c);
  CornerSteps steps(c);
  if (steps.to_next_row < 0 || steps.to_next_item < 0)
    throw Refusal("needs a result that is no larger than its input");
  if (!chunk_pixels(c)) throw Refusal("needs shorter rows, of which shared memory holds three");
}

ConvPlan GroupedKernel::make_plan(const Convolution& c, const Device& device, ArgumentReader&,
                                  WorkspaceLayout& workspace) const {
  Input input(c.in, Input::Need::dense, Terms::whole, workspace);
  Output output(c, workspace);
  FilterPack pack{FilterMap(c),  int(c.groups), group_width_, group_width_,
                  int(c.taps()), false,         group_width_};
  int64_t packed = c.filter.has_dense_rows() ? -1 : workspace.reserve(bytes_of(c.filter));

  Params fixed{};
  fixed.activation = output.activation(), fixed.is_transposed = c.is_transposed();
  fixed.channels = c.in.channels, fixed.in_pixels = c.in.pixels(),
  fixed.out_pixels = c.out.pixels();
  for (int axis : {0, 1}) {
    int padding = c.axes[axis].padding;
    fixed.in_size[axis] = c.in.size[axis], fixed.stride[axis] = c.axes[axis].stride;
    fixed.padding[axis] = c.is_transposed() ? Params::kTaps - 1 - padding : padding;
  }
  fixed.out_raster = Raster::of(c.out.size);
  int64_t channel_blocks = ceil_div(c.in.channels, Params::kChannels);
  int blocks_per_sm = std::clamp((device.shared_bytes_per_block + kReservedSharedBytes) /
                                     (shared_bytes_ + kReservedSharedBytes),
                                 1, Params::kMostBlocksPerSm);
  int64_t runs = std::max<int64_t>(device.sm_count * blocks_per_sm / channel_blocks, 1);
  fixed.channel_blocks = cutlass::FastDivmod(channel_blocks);
  fixed.block_pixels = round_up(ceil_div(c.out.pixels(), runs), Params::kTilePixels);
  fixed.chunk_pixels = chunk_pixels(c);
  LaunchShape launch{unsigned(ceil_div(c.out.pixels(), fixed.block_pixels) * channel_blocks),
                     Params::kThreads, 1, true};

  double tiles = c.out.elements() / 256. * ceil_div(group_width_, 16);
  double busy_us = std::hypot(1.1 * memory_us(bytes_of(c.in) + bytes_of(c.out), device),
                              tiles * kTileUs / device.sm_count);
  ConvPlan planned;
  planned.microseconds = (2 + (packed >= 0)) * kLaunchUs + busy_us + input.microseconds(device) +
                         output.microseconds(device);
  planned.enqueue = [=](const Pointers& pointers, const Call& call) {
    Params params = fixed;
    params.in = static_cast<const char*>(input.enqueue(pointers.in, call));
    params.filter = packed < 0 ? static_cast<char*>(pointers.filter) : call.workspace + packed;
    if (packed >= 0)
      pack.enqueue(pointers.filter, call.workspace + packed, input.is_copied(), nullptr, call);
    Output::Target target = output.begin(pointers, call);
    params.out = target.out, params.residual = target.residual, params.affine = pointers.affine;
    entry_.launch(launch, &params, call);
    output.end(pointers, call);
  };
  return planned;
}

}  // namespace cudakern::conv
