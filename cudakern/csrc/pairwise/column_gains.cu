// The kernel of column_gains(), in stage.hpp. A warp takes a column.
#include "core/overlap.cuh"
#include "pairwise/access.cuh"
#include "pairwise/stage.hpp"

namespace cudakern::pairwise {
namespace {

constexpr int kWarps = 8;

struct GainParams {
  Linear layer;
  Address gains;
};

__global__ void __launch_bounds__(32 * kWarps) gains_kernel(const __grid_constant__ GainParams p) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const Matrix& weight = p.layer.weight;
  int column = blockIdx.x * kWarps + threadIdx.x / 32;
  if (column >= p.layer.depth) return;
  float peak = 0;
#pragma unroll 4
  for (int row = threadIdx.x % 32; row < p.layer.rows; row += 32) {
    float size = fabsf(read<float>(weight, row * weight.row + column * weight.column));
    if (size < INFINITY) peak = fmaxf(peak, size);
  }
  peak = max_over_lanes<32>(peak);
  if (threadIdx.x % 32 == 0) reinterpret_cast<float*>(p.gains.data)[column] = 1 / peak;
}

}  // namespace

Step column_gains(const Linear& layer, NormPacking& scales, WorkspaceLayout& workspace) {
  Address gains = Address::in_workspace(workspace.reserve(layer.depth * sizeof(float)));
  scales.layer.weight = {{gains, DType::f32, sizeof(float)}, sizeof(float), 0};
  return [=](const Call& call) {
    static const Entry entry(gains_kernel);
    GainParams p{layer, gains};
    bind_all(call, p.layer, p.gains);
    entry.launch({unsigned(ceil_div(layer.depth, kWarps)), 32 * kWarps, 1, true}, &p, call);
  };
}

}  // namespace cudakern::pairwise
