// Each pass as a matrix product for each group, whose left operand is the image by (pixel, tap).
//
//                        row     depth   column
//   plain or transposed  pixel   tap     output channel
//   weight's gradient    tap     pixel   output channel
//
// A tap here is an input channel and a place in the filter. All counts are 64-bit.
#pragma once

#include "conv/affine.cuh"
#include "conv/convolution.hpp"
#include "core/activation.cuh"

namespace cudakern::conv {

/// A number in a mixed radix, least digit first. A pixel is (w, h, d, item), a tap (channel, w, h,
/// d).
struct Digits {
  int64_t at[4];

  __device__ Digits() {}
  __device__ Digits(int64_t number, const int64_t (&radix)[3]) {
#pragma unroll
    for (int i = 0; i < 3; ++i) at[i] = number % radix[i], number /= radix[i];
    at[3] = number;
  }

  __device__ void advance(const int64_t (&radix)[3]) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (++at[i] < radix[i]) return;
      at[i] = 0;
    }
    ++at[3];
  }
};

struct PlainParams {
  Convolution convolution;
  Pointers pointers;
  int64_t rows, columns, depth, row_radix[3], depth_radix[3];
  // The weight's gradient is split along the depth, into sums of shape (split, channel, pitch).
  int64_t splits, split_depth, pitch;
  void* sums;
};

template <class Element, bool kIsGradient>
struct Terms {
  using Sum = Real<Element>;
  const PlainParams& params;
  int64_t group;

  __device__ Sum left(const Digits& row, const Digits& depth) const {
    const Convolution& c = params.convolution;
    const Digits &pixel = kIsGradient ? depth : row, &tap = kIsGradient ? row : depth;
    int64_t offset =
        pixel.at[3] * c.in.batch_stride +
        (group * (kIsGradient ? params.row_radix : params.depth_radix)[0] + tap.at[0]) *
            c.in.channel_stride;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis >= c.dims) break;
      const Axis& a = c.axes[axis];
      int64_t shift = tap.at[1 + axis] * a.dilation - a.padding,
              at = pixel.at[axis] * a.stride + shift;
      if (!kIsGradient && c.is_transposed()) {
        int64_t spread = pixel.at[axis] - shift;
        at = spread < 0 || a.stride == 1 ? spread : spread % a.stride ? -1 : spread / a.stride;
      }
      if (uint64_t(at) >= uint64_t(c.in.size[axis])) return 0;
      offset += at * c.in.strides[axis];
    }
    return Sum(static_cast<const Element*>(params.pointers.in)[offset]);
  }

  __device__ Sum right(int64_t column, const Digits& depth) const {
    const Convolution& c = params.convolution;
    if constexpr (kIsGradient) {
      return Sum(static_cast<const Element*>(params.pointers.out)[offset_of(c.out, depth, column)]);
    }
    const Image& f = c.filter;
    int64_t outer = c.is_transposed() ? group * params.depth_radix[0] + depth.at[0]
                                      : group * params.columns + column;
    return Sum(static_cast<const Element*>(
        params.pointers.filter)[outer * f.batch_stride +
                                (c.is_transposed() ? column : depth.at[0]) * f.channel_stride +
                                depth.at[1] * f.strides[0] + depth.at[2] * f.strides[1] +
                                depth.at[3] * f.strides[2]]);
  }

  __device__ __noinline__ void store(int64_t split, int64_t row, int64_t column, Sum sum) const {
    const Convolution& c = params.convolution;
    int64_t channel = group * params.columns + column;
    if constexpr (kIsGradient) {
      static_cast<Sum*>(params.sums)[(split * c.out.channels + channel) * params.pitch + row] = sum;
    } else {
      Digits pixel(row, params.row_radix);
      Sum value[1] = {Line<Sum>::of(params.pointers.affine, channel)(sum)};
      if (auto* residual = static_cast<const Element*>(params.pointers.residual)) {
        value[0] += Sum(residual[offset_of(c.residual, pixel, column)]);
      }
      activate<Element>(c.activation, value)
          .store(static_cast<Element*>(params.pointers.out) + offset_of(c.out, pixel, column));
    }
  }

 private:
  __device__ int64_t offset_of(const Image& image, const Digits& pixel, int64_t column) const {
    return pixel.at[3] * image.batch_stride +
           (group * params.columns + column) * image.channel_stride +
           pixel.at[0] * image.strides[0] + pixel.at[1] * image.strides[1] +
           pixel.at[2] * image.strides[2];
  }
};

}  // namespace cudakern::conv
