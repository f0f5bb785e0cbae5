#include "conv/lowering.hpp"

#include <numeric>

namespace cudakern::conv {
namespace {

using Divisor = cutlass::FastDivmod;

constexpr int kMaxFoldedChannels = 16;

/// The smallest pitch of a pixel, in elements, that makes the stride along a row a whole number of
/// 16-byte vectors.
int window_pitch(const Convolution& c, int element_bytes) {
  int64_t vector = 16 / element_bytes;
  return round_up(c.in.channels, vector / std::gcd(vector, c.axes[0].stride));
}

int64_t folded_channels(const Convolution& c, int fold, int element_bytes) {
  if (fold == 1) return c.axes[0].taps * window_pitch(c, element_bytes);
  return fold == 2 ? c.taps() * c.in.channels : c.group_in() * groups_merged(c);
}

bool can_fold(const Convolution& c, int fold) {
  return c.groups == 1 && !c.is_transposed() && c.taps() > 1 &&
         c.taps() * c.in.channels < 1 << 20 &&
         (fold == 2 || (c.axes[0].dilation == 1 && c.axes[0].taps > 1));
}

Lowering as_windows(const Convolution& c, Terms terms, WorkspaceLayout& workspace) {
  const Axis& row = c.axes[0];
  int pitch = window_pitch(c, terms == Terms::whole ? c.in.element_bytes : 2);
  Fold fold{{(c.out.size[0] - 1) * row.stride + row.taps, c.in.size[1], c.in.size[2]},
            {1, 1, 1},
            {1, 1, 1},
            {},
            {int(-row.padding)},
            pitch};
  Input input(c.in, fold, terms, workspace);
  Image image = input.rows();
  image.channels = row.taps * pitch, image.size[0] = c.out.size[0],
  image.strides[0] = row.stride * pitch;
  return {input,
          image,
          {{1, 1, 0, 1}, c.axes[1], c.axes[2]},
          1,
          int(image.channels),
          int(c.out.channels),
          FilterMap(c, 1, row.taps, pitch)};
}

Lowering as_matrix(const Convolution& c, Terms terms, WorkspaceLayout& workspace) {
  Fold fold{{c.out.size[0], c.out.size[1], c.out.size[2]}};
  for (int i = 0; i < kAxes; ++i) {
    fold.taps[i] = c.axes[i].taps, fold.step[i] = c.axes[i].stride;
    fold.dilation[i] = c.axes[i].dilation, fold.origin[i] = -c.axes[i].padding;
  }
  fold.pitch = round_up(c.taps() * c.in.channels, 16);
  Input input(c.in, fold, terms, workspace);
  Axis single{1, 1, 0, 1};
  return {input,
          input.rows(),
          {single, single, single},
          1,
          fold.pitch,
          int(c.out.channels),
          FilterMap(c, 1, c.taps(), c.in.channels)};
}

}  // namespace

WgmmaArguments WgmmaArguments::read(ArgumentReader& arguments) {
  WgmmaArguments choice{arguments.take("fold", 0, 2),
                        arguments.take("width", 32, 128),
                        arguments.take("halo", 0, 1) == 1,
                        {arguments.take("cluster_m", 1, 2), arguments.take("cluster_n", 1, 2)},
                        arguments.take("split", 1, 1024)};
  if (choice.width & (choice.width - 1)) throw Refusal("takes a width of 32, 64 or 128");
  if (choice.cluster.size() > 2) throw Refusal("has no 2 x 2 cluster");
  return choice;
}

std::vector<Arguments> WgmmaArguments::offers(const Convolution& c, int element_bytes,
                                              bool allows_halo) {
  bool steps_too_far = false;
  for (const Axis& axis : c.axes) steps_too_far |= axis.stride > Im2colShape::kLargestStep;
  std::vector<Arguments> found;
  for (int fold : {0, 1, 2}) {
    bool pays = c.in.channels <= kMaxFoldedChannels || (fold == 2 && steps_too_far);
    if (fold && !(pays && can_fold(c, fold))) continue;
    int64_t bytes = folded_channels(c, fold, element_bytes) * element_bytes;
    std::vector<int> widths{bytes <= 32 ? 32 : bytes <= 64 ? 64 : 128};
    if (bytes > 128 && round_up(bytes, 128) > 1.1 * round_up(bytes, 64)) widths.push_back(64);
    std::vector<int> halos{0};
    if (allows_halo && !fold && c.axes[0].taps > 1 && c.axes[0].stride == 1) halos.push_back(1);
    for (const Arguments& each :
         with_each_value(with_each_value({{{"fold", fold}}}, "width", widths), "halo", halos)) {
      found.push_back(each);
    }
  }
  return found;
}

Lowering Lowering::of(const Convolution& c, int fold, Terms terms, WorkspaceLayout& workspace) {
  if (fold && !can_fold(c, fold)) throw Refusal("cannot fold this filter");
  if (fold) return fold == 1 ? as_windows(c, terms, workspace) : as_matrix(c, terms, workspace);
  int merged = groups_merged(c);
  if (c.filter.elements() * merged >> 30) throw Refusal("needs a smaller filter");
  Input input(c.in, Input::Need::rows, terms, workspace);
  return {input,
          input.rows(),
          {c.axes[0], c.axes[1], c.axes[2]},
          int(c.groups / merged),
          int(c.group_in() * merged),
          int(c.group_out() * merged),
          FilterMap(c, merged)};
}

void AxisTraversal::add_halo(int64_t size) {
  if (step != 1 || reach == 0) throw Refusal("has a halo only for a row of taps at stride 1");
  int64_t zeros_before = -corner, zeros_after = corner + positions + reach - size;
  positions += reach - std::clamp<int64_t>(std::min(zeros_before, zeros_after), 0, reach);
  reach = 0;
}

TmaImagePlan::TmaImagePlan(const Image& image, int dims,
                           const std::array<AxisTraversal, kAxes>& traversals, int width,
                           int box_pixels, int sharers, bool rounds_to_tf32) {
  int64_t positions[kAxes] = {traversals[0].positions, traversals[1].positions,
                              traversals[2].positions};
  int64_t pixels = image.batch * positions[0] * positions[1] * positions[2];
  if (pixels > INT32_MAX - 4096) throw Refusal("needs fewer than 2^31 - 4096 positions");
  pixels_ = pixels;
  tma_image_.raster = raster_ = Raster::of(positions);
  tma_image_.slice_pixels = round_up(ceil_div(box_pixels, sharers), 128 / width);
  tma_image_.slice_bytes = tma_image_.slice_pixels * width;
  box_bytes_ = tma_image_.slice_bytes * sharers;
  if (tma_image_.slice_pixels > 1024) throw Refusal("cannot hold so long a halo");

  bool is_matrix = image.pixel_stride() >= 0 && tma_image_.slice_pixels <= 256;
  for (int axis = 0; axis < kAxes; ++axis) {
    const AxisTraversal& s = traversals[axis];
    is_matrix &= s.positions == image.size[axis] && (s.step == 1 || s.positions == 1) &&
                 !s.corner && !s.reach;
  }
  int bytes = image.element_bytes, rank = tma_image_.rank = is_matrix ? 2 : dims + 2;
  matrix_ = {bytes,
             {image.channels, pixels, 1, 1},
             {image.pixel_stride()},
             {width / bytes, tma_image_.slice_pixels},
             rounds_to_tf32};
  if (is_matrix) {
    tma_image_.raster = Raster::of({pixels + 2048, 1, 1}), tma_image_.step[0] = 1;
    return;
  }

  im2col_ = {
      bytes,         rank, {image.channels}, {}, {}, {}, {}, width / bytes, tma_image_.slice_pixels,
      rounds_to_tf32};
  im2col_.extents[rank - 1] = image.batch, im2col_.strides[rank - 2] = image.batch_stride;
  int64_t limit = 1 << (Im2colShape::bits(rank) - 1);
  for (int axis = 0; axis < dims; ++axis) {
    auto [count, step, lower, reach] = traversals[axis];
    // Any upper corner that admits no further position will do, so take the one nearest the image's
    // edge.
    int64_t least = lower + (count - 1) * step - (image.size[axis] - 1);
    int64_t upper = std::clamp<int64_t>(0, least, least + step - 1);
    if (step > Im2colShape::kLargestStep) throw Refusal("takes strides up to 8");
    if (std::min(lower, upper) < -limit || std::max(lower, upper) >= limit || reach >= 2 * limit) {
      throw Refusal("needs the padding and the filter to span under " + std::to_string(limit) +
                    " pixels");
    }
    im2col_.extents[1 + axis] = image.size[axis], im2col_.strides[axis] = image.strides[axis];
    im2col_.lower[axis] = tma_image_.corner[axis] = lower;
    im2col_.steps[axis] = tma_image_.step[axis] = step;
    im2col_.upper[axis] = upper;
  }
}

TmaImage TmaImagePlan::at(const void* address) const {
  TmaImage tma_image = tma_image_;
  tma_image.map = tma_image.rank == 2 ? matrix_.encode(address) : im2col_.encode(address);
  return tma_image;
}

OperandPlace operand_place(bool k_major, int offset, int width, int box_pitch, int round_bytes) {
  // A wgmma descriptor's low word holds the address and the leading stride. Its high word holds the
  // stride of 8 lines and the swizzle.
  uint32_t swizzle = width == 128 ? 1 : width == 64 ? 2 : 3, leading = k_major ? 1 : box_pitch / 16;
  return {offset / 16 + (leading << 16), 8 * width / 16 + (swizzle << 30), round_bytes / 16,
          k_major ? 2 : width};  // a wgmma takes 32 bytes of each line, or 16 lines
}

SchedulerParams TileCounts::order(const WgmmaArguments& choice, const std::vector<int>& k_tiles,
                                  const Device& device) const {
  int64_t phases = k_tiles.size(), rows = ceil_div(group_rows, choice.cluster.m);
  int64_t items = clusters(choice.cluster) * phases * choice.split;
  if (items >> 30) throw Refusal("needs fewer than 2^30 tiles");
  if (choice.split > k_tiles[0]) throw Refusal("cannot split K in " + std::to_string(choice.split));
  int64_t wave = device.sm_count / choice.cluster.size() / (groups * rows * phases);
  SchedulerParams params{int(items),
                         Divisor(groups * rows),
                         Divisor(phases),
                         Divisor(ceil_div(columns, choice.cluster.n)),
                         Divisor(std::max<int64_t>(wave, 1)),
                         Divisor(rows)};
  for (int phase = 0; phase < phases; ++phase)
    params.k_tiles[phase] = k_tiles[phase] / choice.split;
  params.longer_splits = k_tiles[0] % choice.split;
  return params;
}

void TileCounts::add_clusters(const Arguments& arguments, std::vector<Arguments>& to) const {
  for (auto [m, n] : {std::pair{1, 1}, {1, 2}, {2, 1}}) {
    if (group_rows < m || columns < n) continue;
    to.push_back(arguments);
    to.back().insert({{"cluster_m", m}, {"cluster_n", n}});
  }
}

LaunchShape persistent_launch(const SchedulerParams& order, sm90::Cluster cluster, unsigned threads,
                              const Device& device) {
  unsigned size = cluster.size(), resident = std::max(1u, device.sm_count / size);
  return {std::min<unsigned>(order.items, resident) * size, threads, size, true};
}

}  // namespace cudakern::conv
