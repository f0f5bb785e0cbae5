// Forward, a thread takes one window. Backward, it takes the pixels of x that lie in the same
// windows, and gathers from those whose position names them; so there are no atomics. Threads
// follow the layout, with 16 bytes of channels each where those come last.
//
// As in PyTorch, the first of equal maxima wins, but the last NaN.
#include "core/arguments.hpp"
#include "core/bundle.cuh"
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "max_pool/pool.hpp"

namespace cudakern::max_pool {
namespace {

constexpr int kThreads = 256;

struct Params {
  Pool pool;
  void *fine, *coarse, *positions;
  // Threads by (channels, column, row) or by (column, row, channel), and then by item.
  bool channels_first;
  cutlass::FastDivmod counts[3];
  int64_t threads;
};

struct Spot {
  int64_t item;
  int channel, column, row;

  __device__ Spot(const Params& p, int64_t thread, int width) : item(thread) {
    int digits[3];
    if (p.threads <= INT32_MAX) {
      int rest = thread;
      for (int i = 0; i < 3; ++i) p.counts[i](rest, digits[i], rest);
      item = rest;
    } else {
      for (int i = 0; i < 3; ++i)
        digits[i] = item % p.counts[i].divisor, item /= p.counts[i].divisor;
    }
    channel = (p.channels_first ? digits[2] : digits[0]) * width;
    column = p.channels_first ? digits[0] : digits[1],
    row = p.channels_first ? digits[1] : digits[2];
  }

  template <class Value, class Element>
  __device__ Value* in(const Image& image, Element* data, int at_column, int at_row) const {
    return reinterpret_cast<Value*>(data + item * image.batch_stride +
                                    channel * image.channel_stride + at_column * image.strides[0] +
                                    at_row * image.strides[1]);
  }
};

__device__ bool holds(const Image& image, int column, int row) {
  return unsigned(column) < unsigned(image.size[0]) && unsigned(row) < unsigned(image.size[1]);
}

template <int kWidth>
struct alignas(kWidth) Bytes {
  uint8_t at[kWidth];
};

/// Running maxima and their positions. 16-bit values are compared two at a time.
template <class Element, int kWidth>
struct Maxima {
  using Values = Bundle<Element, kWidth>;
  Values values;
  uint32_t positions[Values::kWords];  // a half of each for each of a pair

  /// So that any first value replaces them, even minus infinity, `first` is its position already.
  __device__ explicit Maxima(uint32_t first) {
    Real<Element> least[kWidth];
    for (auto& each : least) each = -INFINITY;
    values = Values::round(least);
    for (uint32_t& each : positions) each = Values::kIsPaired ? first * 0x10001 : first;
  }

  __device__ __forceinline__ void take(const Values& next, uint32_t position) {
#pragma unroll
    for (int i = 0; i < Values::kWords; ++i) {
      if constexpr (Values::kIsPaired) {
        using Pair = std::conditional_t<std::is_same_v<Element, bf16>, nv_bfloat162, half2>;
        Pair pair = reinterpret_cast<const Pair&>(next.words[i]);
        uint32_t wins =
            __hgt2_mask(pair, reinterpret_cast<Pair&>(values.words[i])) | __hneu2_mask(pair, pair);
        values.words[i] = next.words[i] & wins | values.words[i] & ~wins;
        positions[i] = position * 0x10001 & wins | positions[i] & ~wins;
      } else if (next[i] > values[i] || isnan(next[i])) {
        values.words[i] = next.words[i], positions[i] = position;
      }
    }
  }

  __device__ uint32_t position(int i) const {
    return Values::kIsPaired ? positions[i / 2] >> i % 2 * 16 : positions[i];
  }
};

template <class Body>
__device__ __forceinline__ void for_each_spot(const Params& p, int width, Body&& body) {
  wait_for_previous_kernel();
  admit_next_kernel();
  int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x; thread < p.threads;
       thread += step) {
    body(Spot(p, thread, width));
  }
}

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
    *spot.in<Values>(pool.coarse, static_cast<Element*>(p.coarse), spot.column, spot.row) =
        maxima.values;
    if (!p.positions) return;
    if (kWidth == 1 && pool.positions.element_bytes == 4) {
      *spot.in<int>(pool.positions, static_cast<int*>(p.positions), spot.column, spot.row) =
          maxima.position(0);
      return;
    }
    Bytes<kWidth> bytes;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) bytes.at[i] = maxima.position(i);
    *spot.in<Bytes<kWidth>>(pool.positions, static_cast<char*>(p.positions), spot.column,
                            spot.row) = bytes;
  });
}

/// One window's gradient and positions. If there is no such window, it gives nothing.
template <class Element, int kWidth>
struct Window {
  Bundle<Element, kWidth> grad{};
  uint32_t positions[(kWidth + 3) / 4] = {};

  bool is_real;

  Window() = default;
  __device__ Window(const Params& p, const Spot& spot, int column, int row) {
    const Pool& pool = p.pool;
    // A branch around the loads would make each window wait for the one before.
    is_real = holds(pool.coarse, column, row);
    if (!is_real) column = row = 0;
    grad = *spot.in<decltype(grad)>(pool.coarse, static_cast<Element*>(p.coarse), column, row);
    auto* bytes = static_cast<char*>(p.positions);
    if constexpr (kWidth > 1) {
      auto words = *spot.in<Bundle<float, kWidth / 4>>(pool.positions, bytes, column, row);
      for (int i = 0; i < kWidth / 4; ++i) positions[i] = __float_as_uint(words[i]);
    } else if (pool.positions.element_bytes == 4) {
      positions[0] = *spot.in<int>(pool.positions, static_cast<int*>(p.positions), column, row);
    } else {
      positions[0] = *spot.in<uint8_t>(pool.positions, bytes, column, row);
    }
  }

  __device__ __forceinline__ void give(uint32_t position, Real<Element> (&sums)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      uint32_t differs = kWidth == 1
                             ? positions[0] ^ position
                             : (positions[i / 4] ^ position * 0x01010101) & 0xff << i % 4 * 8;
      if (!differs && is_real) sums[i] += grad[i];
    }
  }
};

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

template <class Element, int kWidth, int kSide>
const Entry* entry_for(bool is_backward) {
  static const Entry forward(forward_kernel<Element, kWidth, kSide>),
      backward(backward_kernel<Element, kWidth, kSide>);
  return is_backward ? &backward : &forward;
}

template <class Element, int kWidth>
const Entry* entry_for(const Pool& pool) {
  if constexpr (sizeof(Element) < 8) {
    if (pool.width() < kWidth) return entry_for<Element, 1>(pool);
    if (pool.known_side() == 2) return entry_for<Element, kWidth, 2>(pool.is_backward);
    if (pool.known_side() == 3) return entry_for<Element, kWidth, 3>(pool.is_backward);
  }
  return entry_for<Element, kWidth, 0>(pool.is_backward);
}

class WindowKernel : public Kernel {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override {
    plan(problem, device, {});
    return {Arguments{}};
  }

  Launches plan(const Problem& problem, const Device&, const Arguments& arguments) const override {
    ArgumentReader(arguments).finish();
    Params fixed{analyse(problem)};
    const Pool& pool = fixed.pool;
    const Image& written = pool.is_backward ? pool.fine : pool.coarse;
    if (pool.is_backward && pool.coarse.plane() == 0 && written.elements())
      throw Refusal("needs at least one window");
    if (written.elements() == 0) return {0, [](const Call&) {}};
    int64_t counts[3] = {written.channels / pool.width(), written.size[0], written.size[1]};
    for (int axis : {0, 1}) {
      const Axis& a = pool.axes[axis];
      if (std::max(written.channels, pool.fine.size[axis] + a.stride +
                                         int64_t{a.size} * a.dilation + a.padding) > INT32_MAX) {
        throw Refusal("needs the channels, and each side with its window, to be under 2^31");
      }
      if (pool.is_backward && pool.known_side())
        counts[1 + axis] = ceil_div(written.size[axis] + a.padding, 2);
    }
    fixed.channels_first = pool.width() == 1 && written.channel_stride != 1;
    if (fixed.channels_first) std::rotate(counts, counts + 1, counts + 3);
    for (int i = 0; i < 3; ++i) fixed.counts[i] = cutlass::FastDivmod(counts[i]);
    fixed.threads = written.batch * counts[0] * counts[1] * counts[2];

    const Entry* entry = with_element(pool.dtype, [&](auto element) {
      return entry_for<decltype(element), sizeof(element) == 8 ? 1 : 16 / sizeof(element)>(pool);
    });
    return {0, [=](const Call& call) {
              Params params = fixed;
              params.fine = call.tensors[fixed.pool.is_backward ? 2 : 0];
              params.coarse = call.tensors[fixed.pool.is_backward ? 0 : 2];
              params.positions = fixed.pool.has_positions ? call.tensors[1] : nullptr;
              entry->launch({blocks_for(fixed.threads, kThreads), kThreads, 1, true}, &params,
                            call);
            }};
  }
};

}  // namespace

const Kernel& window_kernel() {
  static const WindowKernel kernel;
  return kernel;
}

}  // namespace cudakern::max_pool
