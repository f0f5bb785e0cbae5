#include "batch_norm/sweep.hpp"

namespace cudakern::batch_norm {
namespace {

constexpr int kMaxLanes = 32;  // more would mean more partial sums for each channel
constexpr int kLineLanes = 8;  // of 16 bytes each
constexpr int kMinIterations = 4;
constexpr int kMostPrefetchedAccesses = 1 << 20;  // 16 MB, which L2 keeps until they are read

// The cost model need only order the candidates for small tensors. Its constants are a
// least-squares fit to training passes of 0.4 to 51 MB in bf16, on an H100.
constexpr double kLaunchUs = 3.3;
constexpr double kExchangeUs = 3.5;       // for a cluster's blocks to exchange their totals
constexpr double kBandwidthShare = 0.47;  // of the peak, counting each tensor once
constexpr double kAccessUs = 0.47e-3;     // one thread's load or store, in a block alone on its SM
constexpr double kSharedSmFactor = 0.67;  // on that time, beside another block
constexpr double kLineBytes = 5;          // the bytes that cost as much as starting a pixel's line

Sweep with_steps(Sweep sweep) {
  int64_t step = sweep.parts * sweep.block_places(), all = sweep.items * sweep.places;
  sweep.item_step = step / sweep.places, sweep.place_step = step % sweep.places;
  sweep.iterations = all / step, sweep.last_places = all % step;
  bool is_small = all * sweep.all_lanes() <= kMostPrefetchedAccesses;
  sweep.prefetches = is_small ? sweep.iterations + 1 : kMinIterations;
  return sweep;
}

}  // namespace

Sweep Sweep::of(const Norm& norm) {
  const Image& lead = norm.x ? norm.x.image : norm.grad.image;
  int64_t plane = lead.plane();
  Sweep sweep{};
  sweep.along_channels = plane == 1 || (lead.channels > 1 && lead.channel_stride == 1);
  // The width must divide all of these.
  int64_t multiples = (norm.dtype == DType::f64 ? 1 : 16 / lead.element_bytes) |
                      (sweep.along_channels ? lead.channels : plane);
  for (const Norm::Slot* slot :
       {&norm.x, &norm.residual, &norm.out, &norm.grad, &norm.residual_grad}) {
    if (!*slot) continue;
    const Image& image = slot->image;
    int64_t within = image.channel_stride, across = image.plane_stride();
    sweep.has_crops |= across < 0;
    if (!sweep.along_channels) std::swap(within, across);
    multiples |=
        (within != 1) | across | image.batch_stride | image.alignment / image.element_bytes;
  }
  int64_t width = multiples & -multiples;
  // Wide kernels count a plane's places in 32 bits.
  bool is_wide =
      width >= 4 && !sweep.has_crops && (sweep.along_channels ? plane : plane / width) < INT32_MAX;
  sweep.width = is_wide ? width : 1;
  sweep.channels = lead.channels;
  int64_t all_lanes = sweep.all_lanes();
  int64_t most = !sweep.along_channels                  ? 1
                 : is_wide && all_lanes > 2 * kMaxLanes ? kMaxLanes
                                                        : 2 * kMaxLanes;
  // A small tensor spends much of its time on the partial sums, and fewer lanes make fewer.
  bool is_small = lead.elements() / sweep.width <= kMostPrefetchedAccesses;
  bool has_whole_lines = sweep.width * lead.element_bytes == 16 && all_lanes % kLineLanes == 0;
  if (is_small && has_whole_lines && norm.has_totals()) most = std::min<int64_t>(most, kLineLanes);
  sweep.threads = kThreads;
  sweep.channel_blocks = std::max<int64_t>(1, ceil_div(all_lanes, most));
  sweep.lanes = std::max<int64_t>(1, ceil_div(all_lanes, sweep.channel_blocks));
  sweep.items = plane ? lead.batch : 0;
  sweep.places = std::max<int64_t>(1, sweep.along_channels ? plane : plane / sweep.width);
  return sweep;
}

Sweep Sweep::over(const Device& device) const {
  // Take one wave of blocks or, with many channels, the few waves that fill the GPU most evenly.
  int64_t resident = device.sm_count * kBlocksPerSm;
  int64_t most = std::max<int64_t>(1, items * places / (block_places() * kMinIterations));
  auto fill = [&](int64_t count) {
    return double(count * channel_blocks) / round_up(count * channel_blocks, resident);
  };
  Sweep sweep = *this;
  sweep.parts = 1;
  for (int waves = 1; waves <= 8; ++waves) {
    int64_t count = std::clamp<int64_t>(waves * resident / channel_blocks, 1, most);
    if (waves == 1 || fill(count) > 1.06 * fill(sweep.parts)) sweep.parts = count;
  }
  return with_steps(sweep);
}

Sweep Sweep::in_clusters(int threads, int lanes, int parts) const {
  Sweep sweep = *this;
  sweep.threads = threads, sweep.lanes = lanes, sweep.parts = parts, sweep.is_clustered = true;
  sweep.channel_blocks = ceil_div(all_lanes(), lanes);
  return with_steps(sweep);
}

double Sweep::microseconds(const Norm& norm, const Device& device) const {
  const Image& image = norm.shape();
  double bytes = double(norm.images()) * image.elements() * image.element_bytes;
  double memory_us = 1e6 * bytes / (kBandwidthShare * device.bytes_per_second);
  double channel_us = (2. * norm.images() - 1) * image.pixels() / width * kAccessUs;
  // After the launches, a pass takes the longer of the memory's time and the busiest SM's.
  if (!is_clustered) {
    double busiest_us = channel_us * channels / device.sm_count * kSharedSmFactor;
    return norm.launches() * kLaunchUs + std::max(memory_us, busiest_us);
  }
  if (along_channels) channel_us *= 1 + kLineBytes / (block_channels() * image.element_bytes);
  int halves = threads / kThreads;  // a large block counts as two small ones on an SM
  double waves =
      std::max(1., ceil_div(launch().blocks, device.sm_count) * halves * kSharedSmFactor);
  double busiest_us = waves * channel_us * block_channels() / (parts * halves);
  // The SM's time always counts a little, which favours the clusters that use the most SMs.
  return kLaunchUs + kExchangeUs + std::max(memory_us, 0.9 * busiest_us) + 0.1 * busiest_us;
}

Access Sweep::access(const Norm::Slot& slot, const Call& call, bool backwards) const {
  if (!slot) return {};
  const Image& image = slot.image;
  int64_t bytes = image.element_bytes, sign = backwards ? -1 : 1;
  Access found{static_cast<char*>(call.tensors[slot.index]), sign * image.batch_stride * bytes,
               sign * image.plane_stride() * (along_channels ? 1 : width) * bytes,
               image.channel_stride * bytes};
  if (image.plane_stride() < 0) found.place_stride = 0;
  found.step = item_step * found.item_stride + place_step * found.place_stride;
  found.wrapping_step = found.step + found.item_stride - places * found.place_stride;
  if (backwards) found.data -= (items - 1) * found.item_stride;
  if (image.plane_stride() >= 0) {
    if (backwards) found.data -= (places - 1) * found.place_stride;
    return found;
  }
  std::copy_n(image.size, 2, found.size);
  for (int axis = 0; axis < kAxes; ++axis) {
    found.strides[axis] = sign * image.strides[axis] * bytes;
    if (backwards) found.data -= (image.size[axis] - 1) * found.strides[axis];
  }
  return found;
}

Parts Parts::of(int64_t count, int channels) {
  int lanes = 1;
  while (lanes < 32 && (channels / lanes > 128 || count * lanes < kThreads)) lanes *= 2;
  return {nullptr, int(count), channels, lanes};
}

}  // namespace cudakern::batch_norm
