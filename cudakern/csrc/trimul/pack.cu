// A warp packs one row of one projection. It is on the critical path of small calls, so its loads
// are issued together before any is used.
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "trimul/mask.cuh"

namespace cudakern::trimul {
namespace {

using Role = Packing::Role;

constexpr int kWarps = 4;
constexpr int kEach = 4;  // positions that a lane takes at a time
constexpr double kRowNorm = 8192;
constexpr double kLog2E = 1.4426950408889634;

/// A row's weights with the norm's weight folded in, and their share of the bias.
struct Folded {
  float weights[kEach];
  double shift = 0;

  __device__ Folded(const Packing& p, int row, int first) {
    const Matrix &w = p.layer.weight, &gain = p.norm.weight, &bias = p.norm.bias;
    Fetched fetched[kEach][3];
    bool is_inside[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      int k = channel_at(first + i, p.depth_run);
      is_inside[i] = row < p.rows && k < p.depth;
      k = min(k, p.depth - 1);
      fetched[i][0] = {w, min(row, p.rows - 1) * w.row + k * w.column};
      fetched[i][1] = {gain, k * gain.row};
      fetched[i][2] = {bias, k * bias.row};
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float weight = fetched[i][0].value(w), beta = fetched[i][2].value(bias);
      float gamma = gain.data ? fetched[i][1].value(gain) : 1;
      if (!is_inside[i]) weight = gamma = beta = 0;
      bool is_gated = p.role == Role::output_after_gate;
      weights[i] = weight * (is_gated ? folded_gain(gamma, beta) : gamma);
      if (!is_gated) shift += double(weight) * beta;
    }
  }
};

/// The largest power of two by which `size` stays within `limit`.
__device__ double fitting_power(double size, double limit) {
  return size > 0 && isfinite(size) ? ldexp(1.0, max(-120, min(ilogb(limit / size), 120))) : 1;
}

__device__ void pack_row(const Pack& pack, const Packing& p, int index) {
  int lane = threadIdx.x % 32;
  int row = channel_at(index, p.row_run);
  int step = index / p.step_rows, column = p.first_column + index % p.step_rows;
  int positions = p.panel.step_bytes / (kSlabBytes * pack.terms) * kSlabChannels;
  if (step >= p.panel.steps) return;

  const Matrix& b = p.layer.bias;
  Fetched own_bias(b, min(row, p.rows - 1) * b.row);
  bool is_scaled = pack.dtype == DType::f16;
  double squares = 0, shift = 0;
  for (int first = lane * kEach; is_scaled && first < positions; first += 32 * kEach) {
    for (float weight : Folded(p, row, first).weights) squares += double(weight) * weight;
  }
  // What the stage's sigmoid takes: tanh(g / 2) in bf16, and 2^(-g log2 e) in fp16.
  double factor = p.role != Role::gate ? 1 : is_scaled ? -kLog2E : 0.5;
  double norm = is_scaled ? sqrt(sum_over_lanes<32>(squares)) : 0;
  float stretch = is_scaled ? fitting_power(norm, kRowNorm) : factor;

  char* line = p.panel.matrices.data + int64_t{step} * p.panel.step_bytes + column * 128;
  for (int first = lane * kEach; first < positions; first += 32 * kEach) {
    Folded folded(p, row, first);
    shift += folded.shift;
    int k = first % kSlabChannels;
    char* to = line + first / kSlabChannels * kSlabBytes * pack.terms + (2 * k ^ column % 8 * 16);
    for (int term = 0; term < pack.terms; ++term, to += kSlabBytes) {
      alignas(8) uint16_t rounded[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        float value = folded.weights[i] * stretch;
        if (term == 1) value -= __half2float(__float2half(value));
        rounded[i] = is_scaled ? __half_as_ushort(__float2half(value))
                               : __bfloat16_as_ushort(__float2bfloat16(value));
      }
      *reinterpret_cast<uint2*>(to) = *reinterpret_cast<uint2*>(rounded);
    }
  }

  double bias = sum_over_lanes<32>(shift) + (row < p.rows ? own_bias.value(b) : 0);
  if (lane != 0) return;
  if (is_scaled && p.role == Role::value) {
    factor = fitting_power(norm * sqrt(double(p.depth)) + fabs(bias), pack.operand_limit);
    if (row < p.rows) reinterpret_cast<float*>(p.unscales.data)[row] = 1 / factor;
  }
  // In fp16 the last gate is kGateScale too large, which the output's constants undo.
  if (is_scaled && p.role == Role::output_after_gate) bias *= kGateScale;
  if (is_scaled && p.role >= Role::output) factor /= kGateScale;
  float* constants = reinterpret_cast<float*>(p.panel.constants.data + step * kConstantBytes);
  constants[column / 2 * 4 + column % 2] = bias * factor;
  constants[column / 2 * 4 + column % 2 + 2] = is_scaled ? factor / stretch : 1;
}

__global__ void __launch_bounds__(32 * kWarps) pack_kernel(const __grid_constant__ Pack pack) {
  int warp = threadIdx.x / 32;
  int block = blockIdx.x - (pack.mask_peaks.data ? kMaskPeaks / kWarps : 0);
  wait_for_previous_kernel();
  admit_next_kernel();
  if (block < 0) return find_mask_peak(pack, blockIdx.x * kWarps + warp);
  pack_row(pack, pack.packings[block % Pack::kPackings], block / Pack::kPackings * kWarps + warp);
}

}  // namespace

void Pack::enqueue(const Call& call) const {
  static const Entry entry(pack_kernel);
  Pack pack = *this;
  int rows = 0;
  for (Packing& p : pack.packings) {
    bind_all(call, p.layer, p.norm, p.panel, p.unscales);
    rows = std::max(rows, p.panel.steps * p.step_rows);
  }
  bind_all(call, pack.mask, pack.mask_peaks);
  unsigned warps = rows * kPackings + (pack.mask_peaks.data ? kMaskPeaks : 0);
  entry.launch({warps / kWarps, 32 * kWarps, 1, true}, &pack, call);
}

}  // namespace cudakern::trimul
