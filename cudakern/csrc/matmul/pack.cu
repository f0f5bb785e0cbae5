// Each thread gathers 8 elements of a line and writes them as 16 bytes; the padding is zero.
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "matmul/passes.hpp"

namespace cudakern::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kVector = 8;

struct PackParams {
  Pack::Shape shape;
  int64_t vectors;
  const uint16_t* from;
  uint4* to;
};

__global__ void __launch_bounds__(kThreads) pack_kernel(const PackParams params) {
  const Pack::Shape& shape = params.shape;
  wait_for_previous_kernel();
  admit_next_kernel();
  for (int64_t vector = blockIdx.x * int64_t{kThreads} + threadIdx.x; vector < params.vectors;
       vector += gridDim.x * int64_t{kThreads}) {
    int64_t line = vector * kVector / shape.pitch, first = vector * kVector - line * shape.pitch;
    int64_t item = line / shape.lines;
    const uint16_t* from = params.from + (line - item * shape.lines) * shape.from.row +
                           item % shape.batch[0] * shape.from.batch[0] +
                           item / shape.batch[0] * shape.from.batch[1];
    auto element = [&](int i) -> uint32_t {
      return first + i < shape.length ? from[(first + i) * shape.from.column] : 0;
    };
    auto pair = [&](int i) { return element(i) | element(i + 1) << 16; };
    params.to[vector] = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace

Pack::Pack(int64_t rows, int64_t k, const int64_t (&batch)[2], const Strides& strides)
    : along_k_(rows == 1 || (k > 1 && strides.column <= strides.row)) {
  shape_.lines = along_k_ ? rows : k;
  shape_.length = along_k_ ? k : rows;
  // Lines that start on a cache line load faster, but that would inflate short ones.
  shape_.pitch = round_up(shape_.length, shape_.length > 256 ? 64 : kVector);
  shape_.from = strides;
  if (!along_k_) std::swap(shape_.from.row, shape_.from.column);
  for (int mode : {0, 1}) shape_.batch[mode] = strides.batch[mode] ? batch[mode] : 1;
}

int64_t Pack::bytes() const {
  return shape_.batch[1] * shape_.batch[0] * shape_.lines * shape_.pitch * sizeof(uint16_t);
}

Strides Pack::strides() const {
  int64_t matrix = shape_.lines * shape_.pitch;
  return {along_k_ ? shape_.pitch : 1,
          along_k_ ? 1 : shape_.pitch,
          {shape_.batch[0] > 1 ? matrix : 0, shape_.batch[1] > 1 ? matrix * shape_.batch[0] : 0}};
}

void Pack::enqueue(const void* from, void* to, const Call& call) const {
  static const Entry entry(pack_kernel);
  PackParams params{shape_, bytes() / int64_t{sizeof(uint4)}, static_cast<const uint16_t*>(from),
                    static_cast<uint4*>(to)};
  entry.launch({blocks_for(params.vectors, kThreads), kThreads, 1, true}, &params, call);
}

}  // namespace cudakern::matmul
