// A warp packs one row of one projection. It is on the critical path of small calls, so its usual
// path is short, and its loads are issued together before any is used.
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "trimul/mask.cuh"

namespace cudakern::trimul {
namespace {

using Role = Packing::Role;

constexpr int kWarps = 4;
constexpr int kEach = 4;  // channels that a lane takes at a time
constexpr float kRowNorm = 8192;
constexpr float kGateStretch = 64;
constexpr float kLog2E = 1.44269504f;

/// Up to kEach neighbouring parameters on their way from memory: in one load, if they allow it.
class Run {
 public:
  __device__ Run(const Matrix& of, int64_t offset, int64_t stride, int count)
      : of_(of), offset_(offset), stride_(stride), count_(of.data ? count : 0) {
    const char* at = of.data + offset;
    __builtin_assume(__isGlobal(at));
    int bytes = of.element_bytes;
    is_vector_ = count_ >= kEach && stride == bytes && bytes <= 4 &&
                 !(reinterpret_cast<uintptr_t>(at) & (kEach * bytes - 1));
    if (is_vector_ && bytes == 2) halves_ = *reinterpret_cast<const uint2*>(at);
    if (is_vector_ && bytes == 4) singles_ = *reinterpret_cast<const uint4*>(at);
  }

  /// `absent` stands for what there is not.
  __device__ void take(float (&values)[kEach], float absent) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      uint16_t narrow = (&halves_.x)[i / 2] >> i % 2 * 16;
      values[i] = of_.dtype == DType::f16 ? __half2float(__ushort_as_half(narrow))
                                          : __uint_as_float((&singles_.x)[i] | narrow << 16);
    }
    if (is_vector_) return;
#pragma unroll 1
    for (int i = 0; i < kEach; ++i) {
      for (int j = 1; j < kEach; ++j) values[j - 1] = values[j];  // an index would go to memory
      values[kEach - 1] = i < count_ ? read<float>(of_, offset_ + i * stride_) : absent;
    }
  }

 private:
  const Matrix& of_;
  int64_t offset_, stride_;
  int count_;
  bool is_vector_;
  uint2 halves_{};
  uint4 singles_{};
};

/// Some of a row's weights with the norm's weight folded in, and their share of the bias.
struct Folded {
  float weights[kEach];
  double shift = 0;

  __device__ Folded(const Packing& p, int row, int first) {
    const Matrix &w = p.layer.weight, &gain = p.norm.weight, &bias = p.norm.bias;
    int count = row < p.rows ? p.depth - first : 0;
    Run runs[] = {{w, row * w.row + first * w.column, w.column, count},
                  {gain, first * gain.row, gain.row, count},
                  {bias, first * bias.row, bias.row, count}};
    float gammas[kEach], betas[kEach];
    runs[0].take(weights, 0), runs[1].take(gammas, 1), runs[2].take(betas, 0);
    bool is_gated = p.role == Role::output_after_gate;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      shift += double(weights[i]) * (is_gated ? 0 : betas[i]);
      weights[i] *= is_gated ? folded_gain(gammas[i], betas[i]) : gammas[i];
    }
  }
};

/// The largest power of two by which `size` stays within `limit`.
__device__ float fitting_power(float size, float limit) {
  float ratio = fminf(fmaxf(__fdividef(limit, size), 0x1p-110f), 0x1p110f);
  return size > 0 ? __uint_as_float(__float_as_uint(ratio) & 0x7f800000) : 1;
}

__device__ float inverse_of_power(float power) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power));
}

/// The sum of squares may be beyond a float's range where its root is not.
__device__ float root(double squares) {
  double inverse;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(squares));
  return squares > 0 ? squares * inverse : 0;
}

/// A row is stored times `stretch`, and the stage multiplies its sums by `scale`.
struct Scaling {
  float stretch, scale = 1;
};

/// The sigmoid takes 2^(-g log2 e), and the last gate is kGateScale too large.
__device__ Scaling fit_fp16(const Pack& pack, const Packing& p, float norm, float bias) {
  float size = p.role == Role::gate ? norm : fmaxf(norm, fabsf(bias));
  if (p.role == Role::value) size = norm * p.depth * rsqrtf(p.depth) + fabsf(bias);
  float power = fitting_power(size, p.role == Role::value ? pack.operand_limit : kRowNorm);
  if (p.role == Role::value) return {power};
  if (p.role != Role::gate) return {power, inverse_of_power(power * kGateScale)};
  // Only two terms have scales. With one, a row so large that it must shrink gives gates that are
  // open or shut regardless.
  power = fminf(power, pack.terms == 2 ? kGateStretch : 1);
  return {-kLog2E * power, inverse_of_power(power)};
}

/// Rounds `value` to the panel's type, and leaves in it what the rounding lost.
__device__ uint32_t take_term(float& value, bool is_fp16) {
  half narrow = __float2half(value);
  nv_bfloat16 coarse = __float2bfloat16(value);
  value -= is_fp16 ? __half2float(narrow) : __bfloat162float(coarse);
  return is_fp16 ? __half_as_ushort(narrow) : __bfloat16_as_ushort(coarse);
}

__device__ void pack_row(const Pack& pack, const Packing& p, int index) {
  int lane = threadIdx.x % 32;
  int row = channel_at(index, p.row_run);
  int step = index >> (p.step_rows == kStepColumns ? 6 : 5);
  int column = p.first_column + index - step * p.step_rows;
  int channels = p.panel.step_bytes / (2 * kStepColumns) >> (pack.terms - 1);
  if (step >= p.panel.steps) return;

  const Matrix& b = p.layer.bias;
  Fetched own_bias(b, min(row, p.rows - 1) * b.row);
  bool is_fp16 = pack.dtype == DType::f16;
  char* line = p.panel.matrices.data + int64_t{step} * p.panel.step_bytes + column * 128;
  Scaling scaling{p.role == Role::gate ? 0.5f : 1};  // in bf16 the sigmoid takes tanh(g / 2)
  double bias;
#pragma unroll 1
  for (bool measures = is_fp16;; measures = false) {
    double squares = 0, shift = 0;
#pragma unroll 1
    for (int first = lane * kEach; first < channels; first += 32 * kEach) {
      Folded folded(p, row, first);
      shift += folded.shift;
      for (float& weight : folded.weights) {
        squares += double(weight) * weight;
        weight *= scaling.stretch;
      }
      char* slab = line + first / kSlabChannels * kSlabBytes * pack.terms;
#pragma unroll 1
      for (int term = 0; !measures && term < pack.terms; ++term, slab += kSlabBytes) {
#pragma unroll
        for (int i = 0; i < kEach; i += 2) {
          int k = position_at((first + i) % kSlabChannels, p.depth_run);
          *reinterpret_cast<uint32_t*>(slab + (2 * k ^ column % 8 * 16)) =
              take_term(folded.weights[i], is_fp16) | take_term(folded.weights[i + 1], is_fp16)
                                                          << 16;
        }
      }
    }
    bias = sum_over_lanes<32>(shift) + (row < p.rows ? own_bias.value(b) : 0);
    if (is_fp16 && p.role == Role::output_after_gate) bias *= kGateScale;
    if (!measures) break;
    scaling = fit_fp16(pack, p, root(sum_over_lanes<32>(squares)), bias);
  }

  if (lane != 0) return;
  if (p.unscales.data && row < p.rows) {
    reinterpret_cast<float*>(p.unscales.data)[row] = inverse_of_power(scaling.stretch);
  }
  float half_bias = bias * scaling.stretch / 2;
  float most = is_fp16 ? 60000 : 1e37f;  // opens or shuts a gate as any larger bias would
  if (p.role == Role::gate && fabsf(half_bias) > most) half_bias = copysignf(most, half_bias);
  uint32_t terms[3];
  for (uint32_t& term : terms) term = take_term(half_bias, is_fp16);
  char* constants = p.panel.constants.data + step * kConstantBytes;
  reinterpret_cast<uint4*>(constants)[column] = {terms[0] | terms[1] << 16, terms[2], 0, 0};
  reinterpret_cast<float*>(constants + kBiasBytes)[column] = scaling.scale;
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
