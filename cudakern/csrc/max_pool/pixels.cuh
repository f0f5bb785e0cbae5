// Any pool. Forward, a thread takes one window. Backward, it takes the pixels of x that lie in the
// same windows, and gathers from those whose position names them; so there are no atomics. Threads
// follow the layout, with 16 bytes of channels each where those come last.
#pragma once

#include "max_pool/maxima.cuh"

namespace cudakern::max_pool {

template <class Element, int kWidth, int kSide>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Params p) {
  using Values = Bundle<Element, kWidth>;
  const Pool& pool = p.pool;
  const Axis &along = pool.axes[0], &down = pool.axes[1];
  for_each_spot(p, kWidth, [&](const Spot& spot) {
    int left = spot.column * along.stride - along.padding,
        top = spot.row * down.stride - down.padding;
    auto first_inside = [](int start, int gap) {
      return start >= 0 ? 0 : kSide ? 1 : (gap - 1 - start) / gap;
    };
    auto* x = static_cast<Element*>(p.fine);
    int first_tap = first_inside(left, along.dilation),
        first_row = first_inside(top, down.dilation);
    Maxima<Element, kWidth> maxima(first_row * along.size + first_tap);
    if constexpr (kSide > 0) {
      const Element* corner = spot.in<Element>(pool.fine, x, left, top);
      Values window[kSide * kSide];
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) {
        const Element* from =
            corner + i % kSide * pool.fine.strides[0] + i / kSide * pool.fine.strides[1];
        window[i] = holds(pool.fine, left + i % kSide, top + i / kSide) ? Values::load(from)
                                                                        : maxima.values;
      }
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) maxima.take(window[i], i);
    } else {
      Values least = maxima.values;
      for (int r = first_row; r < down.size; ++r) {
#pragma unroll 4
        for (int s = first_tap; s < along.size; ++s) {
          int column = left + s * along.dilation, row = top + r * down.dilation;
          Values next = least;
          if (holds(pool.fine, column, row)) next = *spot.in<Values>(pool.fine, x, column, row);
          maxima.take(next, r * along.size + s);
        }
      }
    }
    store(p, spot, spot.column, maxima);
  });
}

template <class Element, int kWidth, int kSide>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ Params p) {
  using Values = Bundle<Element, kWidth>;
  const Pool& pool = p.pool;
  const Axis &along = pool.axes[0], &down = pool.axes[1];
  auto* out = static_cast<Element*>(p.fine);
  for_each_spot(p, kWidth, [&](const Spot& spot) {
    if constexpr (kSide > 0) {
      // The 2 x 2 pixels at a window's corner. The windows before it reach them only with a third
      // tap.
      constexpr int kReach = kSide - 1;
      Window<Element, kWidth> windows[kReach][kReach];
#pragma unroll
      for (int i = 0; i < kReach * kReach; ++i) {
        windows[i / kReach][i % kReach] = {p, spot, spot.column - i % kReach,
                                           spot.row - i / kReach};
      }
#pragma unroll
      for (int pixel = 0; pixel < 4; ++pixel) {
        Real<Element> sums[kWidth] = {};
#pragma unroll
        for (int i = kReach * kReach - 1; i >= 0; --i) {
          int r = pixel / 2 + i / kReach * 2, s = pixel % 2 + i % kReach * 2;
          if (r < kSide && s < kSide) windows[i / kReach][i % kReach].give(r * kSide + s, sums);
        }
        int column = 2 * spot.column - along.padding + pixel % 2,
            row = 2 * spot.row - down.padding + pixel / 2;
        if (holds(pool.fine, column, row))
          *spot.in<Values>(pool.fine, out, column, row) = Values::round(sums);
      }
    } else {
      auto for_each_window = [](const Axis& axis, int pixel, auto&& body) {
        int padded = pixel + axis.padding, span = (axis.size - 1) * axis.dilation;
        int first = padded <= span ? 0 : (padded - span - 1) / axis.stride + 1;
        for (int window = first, offset = padded - first * axis.stride; offset >= 0;
             ++window, offset -= axis.stride) {
          int tap = axis.dilation == 1 ? offset : offset / axis.dilation;
          if (tap * axis.dilation == offset) body(window, tap);
        }
      };
      Real<Element> sums[kWidth] = {};
      for_each_window(down, spot.row, [&](int row, int r) {
        for_each_window(along, spot.column, [&](int column, int s) {
          Window<Element, kWidth>(p, spot, column, row).give(r * along.size + s, sums);
        });
      });
      *spot.in<Values>(pool.fine, out, spot.column, spot.row) = Values::round(sums);
    }
  });
}

}  // namespace cudakern::max_pool
