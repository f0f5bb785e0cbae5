// What the depthwise kernels share. A thread owns a few channels, and walks down strips of the
// image that are a few cells wide. Each step reads the pixels of one row of cells, once, and meets
// every row of the filter with them. Neighbouring lanes have neighbouring channels.
#pragma once

#include "conv/depthwise.hpp"
#include "core/bundle.cuh"
#include "core/overlap.cuh"

namespace cudakern::conv {

template <class Element_, Pass kPass_, int kTaps_, int kStride_, int kChannels_, int kCells_,
          int kBlocksPerSm_>
struct Strips {
  using Element = Element_;
  static constexpr Pass kPass = kPass_;
  static constexpr int kTaps = kTaps_, kStride = kStride_, kChannels = kChannels_, kCells = kCells_;
  static constexpr int kBlocksPerSm = kBlocksPerSm_;
  using Pixel = Bundle<Element, kChannels>;

  /// A cell's side, in pixels of the input and of the output.
  static constexpr int kIn = kPass == Pass::transposed ? 1 : kStride, kOut = kStride / kIn;
  /// The further cells on which a cell's output depends.
  static constexpr int kHalo = (kTaps + kStride - 1) / kStride - 1;
  static constexpr int kInColumns = kOut > 1 ? kCells + kHalo : (kCells - 1) * kIn + kTaps;
  static constexpr int kOutColumns = kCells * kOut;
  /// The rows of the output that a step touches. The first kOut of them are then complete.
  static constexpr int kLiveRows = kOut > 1 ? kTaps : kHalo + 1;

  /// The tap that joins a step's input row to a live row, or an input column to an output column.
  static constexpr int tap_down(int in, int live) {
    return kOut > 1 ? live : in + kIn * (kHalo - live);
  }
  static constexpr int tap_along(int in, int out) {
    return kOut > 1 ? out + kOut * (kHalo - in) : in - kIn * out;
  }

  /// Calls `body(live row, output column, tap down, tap along)` for all that one input pixel meets.
  template <class Body>
  static __device__ __forceinline__ void for_each_tap(int in_row, int in_column, Body&& body) {
#pragma unroll
    for (int i = 0; i < kLiveRows * kOutColumns; ++i) {
      int live = i / kOutColumns, out = i % kOutColumns;
      int down = tap_down(in_row, live), along = tap_along(in_column, out);
      if (down < kTaps && along >= 0 && along < kTaps) body(live, out, down, along);
    }
  }
};

/// A thread's place in its block, and its block's among those with the same channels.
struct Worker {
  int index, lane, strip;
  int block_channel, channel;

  __device__ Worker(const DepthwiseParams& p, int channels_each)
      : lane(threadIdx.x % p.lanes), strip(threadIdx.x / p.lanes) {
    p.channel_blocks(index, block_channel, blockIdx.x);
    block_channel *= p.lanes * channels_each;
    channel = block_channel + lane * channels_each;
  }

  __device__ bool is_busy(const DepthwiseParams& p) const {
    return strip < p.block_strips && channel < p.channels;
  }

  /// Calls `body(item, first cell along, first cell down, cells down)` for each of its strips.
  template <class Body>
  __device__ __forceinline__ void for_each_strip(const DepthwiseParams& p, int cells,
                                                 Body&& body) const {
    int step = p.channel_blocks.div(gridDim.x) * p.block_strips;
    for (int number = index * p.block_strips + strip; number < p.strips; number += step) {
      int rest, across, item, segment;
      p.strips_across(rest, across, number);
      p.segments(item, segment, rest);
      int first = segment * p.segment_cells;
      body(item, across * cells, first, min(p.segment_cells, p.cells_down - first));
    }
  }
};

/// A strip's pixels in one image, a row at a time. Those outside it read as zeros.
template <class Pixel, int kColumns>
class Rows {
 public:
  __device__ Rows(const DepthwiseParams::Side& side, const char* channel, int item, int column,
                  int row)
      : side_(side), row_(row + side.origin[1]) {
    column += side.origin[0];
    address_ = channel + item * side.item_bytes + row_ * side.row_bytes +
               int64_t{column} * side.column_bytes;
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      columns_ |= (unsigned(column + i) < unsigned(side.width)) << i;
  }

  __device__ bool has_row(int ahead = 0) const {
    return unsigned(row_ + ahead) < unsigned(side_.height);
  }
  __device__ bool has_column(int i) const { return columns_ >> i & 1; }
  __device__ Pixel* at(int i, int64_t offset = 0) const {
    const char* address = address_ + offset + i * side_.column_bytes;
    __builtin_assume(__isGlobal(address));
    return reinterpret_cast<Pixel*>(const_cast<char*>(address));
  }
  __device__ void advance() { ++row_, address_ += side_.row_bytes; }

  /// Takes the current row, if it is wanted, and moves on.
  __device__ __forceinline__ void take(Pixel (&pixels)[kColumns], bool is_wanted) {
    uint32_t columns = is_wanted && has_row() ? columns_ : 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) pixels[i] = columns >> i & 1 ? *at(i) : Pixel{};
    advance();
  }

  /// A thread's own loads are too few to keep the memory busy. Its neighbours ask for the other
  /// columns.
  __device__ __forceinline__ void prefetch(int ahead, int first, int count) const {
    uint32_t columns = has_row(ahead) ? columns_ : 0;
#pragma unroll
    for (int i = first; i < first + count; ++i) {
      if (columns >> i & 1)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(at(i, ahead * side_.row_bytes)));
    }
  }

 private:
  const DepthwiseParams::Side& side_;
  const char* address_;
  int row_;
  uint32_t columns_ = 0;
};

/// The input of a strip's steps, loaded one step early.
template <class S>
class Steps {
 public:
  using Pixels = typename S::Pixel[S::kIn][S::kInColumns];

  __device__ Steps(const DepthwiseParams& p, int channel, int item, int along, int down, int cells)
      : rows_(p.in_side, p.in + channel * sizeof(typename S::Element), item, along * S::kIn,
              down * S::kIn),
        left_(cells + S::kHalo),
        ahead_(p.ahead) {
    load();
  }

  /// Gives this step's pixels. Returns false if they are all padding.
  __device__ __forceinline__ bool take(Pixels& pixels) {
    bool is_real = rows_.has_row(-1) || rows_.has_row(-S::kIn);
#pragma unroll
    for (int i = 0; i < S::kIn * S::kInColumns; ++i) {
      pixels[i / S::kInColumns][i % S::kInColumns] = next_[i / S::kInColumns][i % S::kInColumns];
    }
    load();
    return is_real;
  }

 private:
  __device__ __forceinline__ void load() {
    constexpr int kOwn = S::kCells * S::kIn;
#pragma unroll
    for (int row = 0; row < S::kIn; ++row) {
      if (ahead_ && ahead_ < left_)
        rows_.prefetch(ahead_ * S::kIn, (S::kInColumns - kOwn) / 2, kOwn);
      rows_.take(next_[row], left_ > 0);
    }
    --left_;
  }

  Rows<typename S::Pixel, S::kInColumns> rows_;
  Pixels next_;
  int left_, ahead_;
};

}  // namespace cudakern::conv
