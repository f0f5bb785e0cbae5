// The kernel of sum_parts(), in fused.hpp. A block takes one tile, as attention/tiles.cu does.
#include "attention/elements.cuh"
#include "attention/tile_coord.cuh"
#include "attention_grad/fused.hpp"
#include "core/overlap.cuh"

namespace cudakern::attention_grad {
namespace {

constexpr int kThreads = 2 * kWarpgroupThreads;

struct SumParams : Params {
  float unscale;
};

__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ SumParams p) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const Gradient& g = p.gradient;
  TileCoord at(p.tiles, blockIdx.x);
  if (at.query(0) >= g.queries || at.key(0) >= g.keys) return;
  const char* first = p.parts.data + int64_t{blockIdx.x} * kBiasTileBytes;
  float sums[16] = {};
#pragma unroll 2
  for (int split = 0; split < p.splits; ++split) {
    auto* part = reinterpret_cast<const float4*>(first + split * p.part_bytes());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float4 own = part[at.vector(i)];
      sums[4 * i] += own.x, sums[4 * i + 1] += own.y, sums[4 * i + 2] += own.z,
          sums[4 * i + 3] += own.w;
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (at.query(i) >= g.queries || at.key(i) >= g.keys) continue;
    int64_t line = g.dbias.offset(at.head / g.heads, 0, at.head % g.heads, at.query(i));
    write_element(g.dbias, line + at.key(i) * g.dbias.channel, sums[i] * p.unscale);
  }
}

}  // namespace

Step sum_parts(const Params& fixed, float factor) {
  return [=](const Call& call) {
    static const Entry entry(sum_kernel);
    SumParams p{fixed, factor};
    p.bind(call);
    entry.launch({unsigned(p.part_bytes() / kBiasTileBytes), kThreads, 1, true}, &p, call);
  };
}

}  // namespace cudakern::attention_grad
