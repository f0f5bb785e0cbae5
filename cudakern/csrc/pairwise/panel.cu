// The kernel that packs the weights into panels (panel.hpp).
//
// A warp packs one row of one projection, and a block one norm. The kernel is on the critical path
// of small calls, so its usual path is short, and its loads are all issued before any is used. The
// blocks are large, which leaves most SMs free for the next stage to start on.
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "core/pairs.cuh"
#include "pairwise/access.cuh"
#include "pairwise/panel.hpp"
#include "pairwise/scale.cuh"

namespace cudakern::pairwise {
namespace {

/// The scales take more registers than 32 warps would have.
constexpr int warps_of(DType dtype) { return dtype == DType::f16 ? 16 : 32; }

constexpr int kEach = 4;  // channels that a lane takes at a time
constexpr int kClearedBytesPerBlock = 1 << 16;

/// Up to kEach consecutive parameters, loaded as one vector if their layout allows it.
class PendingRun {
 public:
  __device__ PendingRun(const Matrix& of, int64_t offset, int64_t stride, int count)
      : of_(of), offset_(offset), stride_(stride), count_(of.data ? count : 0) {
    const char* at = of.data + offset;
    __builtin_assume(__isGlobal(at));
    int bytes = of.element_bytes;
    is_vector_ = count_ >= kEach && stride == bytes && bytes <= 4 &&
                 !(reinterpret_cast<uintptr_t>(at) & (kEach * bytes - 1));
    if (is_vector_ && bytes == 2) halves_ = *reinterpret_cast<const uint2*>(at);
    if (is_vector_ && bytes == 4) singles_ = *reinterpret_cast<const uint4*>(at);
  }

  /// Elements that do not exist read as `absent`.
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
      for (int j = 1; j < kEach; ++j) values[j - 1] = values[j];  // indexing would use local memory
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

/// Reads some of a row's weights. In fp16 they are divided by the scales of the norm's channels.
template <bool kIsScaled>
__device__ void read_weights(const Packing& p, const NormPacking& norm, int row, int first,
                             float (&weights)[kEach]) {
  const Matrix &w = p.layer.weight, &gain = norm.layer.weight, &shift = norm.layer.bias;
  int count = row < p.rows ? norm.width - first : 0;
  PendingRun own(w, row * w.row + first * w.column, w.column, count);
  if constexpr (kIsScaled) {
    PendingRun runs[] = {{gain, first * gain.row, gain.row, count},
                         {shift, first * shift.row, shift.row, count}};
    float gains[kEach], shifts[kEach];
    own.take(weights, 0), runs[0].take(gains, 1), runs[1].take(shifts, 0);
#pragma unroll
    for (int i = 0; i < kEach; ++i) weights[i] *= Scale::of_channel(gains[i], shifts[i]).inverse;
  } else {
    own.take(weights, 0);
  }
}

/// The two factors that undo the scales of a and b, for one channel of t.
__device__ float* unscales_at(const NormPacking& of_t, int position) {
  return reinterpret_cast<float*>(of_t.table.data) + 2 * (of_t.positions + position);
}

template <class Element>
__device__ void pack_row(const Pack& pack, const Packing& p, int index) {
  constexpr bool kIsScaled = std::is_same_v<Element, f16>;
  const NormPacking& norm = pack.norms[p.norm];
  int lane = threadIdx.x % 32;
  int row = channel_at(index, p.row_run);
  int step = index >> (p.step_rows == kStepColumns ? 6 : 5);
  int column = p.first_column + index - step * p.step_rows;
  if (step >= p.panel.steps) return;

  const Matrix& b = p.layer.bias;
  PendingLoad pending(b, min(row, p.rows - 1) * b.row);
  float weights[kEach], peak = 0;
#pragma unroll 1
  for (int first = lane * kEach; kIsScaled && first < norm.positions; first += 32 * kEach) {
    read_weights<kIsScaled>(p, norm, row, first, weights);
    for (float weight : weights) peak = fmaxf(peak, fabsf(weight));
  }
  if (kIsScaled) peak = max_over_lanes<32>(peak);
  Scale scale(peak);

  int terms = kIsScaled ? pack.terms : 1;
  char* line = p.panel.matrices.data + int64_t{step} * p.panel.step_bytes + column * 128;
#pragma unroll 1
  for (int first = lane * kEach; first < norm.positions; first += 32 * kEach) {
    if (!kIsScaled || norm.positions > 32 * kEach) {
      read_weights<kIsScaled>(p, norm, row, first, weights);
    }
    char* slab = line + first / kSlabChannels * kSlabBytes * terms;
#pragma unroll
    for (int i = 0; i < kEach; i += 2) {
      float2 rest{weights[i], weights[i + 1]};
      if (kIsScaled) rest = {rest.x * scale.factor, rest.y * scale.factor};
      int k = position_at((first + i) % kSlabChannels, norm.run);
      for (int term = 0; term < terms; ++term) {
        uint32_t vec2 = round_pair<Element>(rest.x, rest.y);
        *reinterpret_cast<uint32_t*>(slab + term * kSlabBytes + (2 * k ^ column % 8 * 16)) = vec2;
        rest = {rest.x - widen_pair<Element>(vec2).x, rest.y - widen_pair<Element>(vec2).y};
      }
    }
  }

  if (lane != 0) return;
  float bias = row < p.rows ? pending.value(b) : 0, factor = 1;
  if (kIsScaled && p.unscale >= 0 && row < p.rows) {
    // Few values will be larger than this.
    float size = (4 << Scale::kChannelExponent) * peak * sqrtf(norm.width) + fabsf(bias);
    Scale of_planes(pack.scales_planes ? size : 1 << Scale::kTopExponent);
    const NormPacking& of_t = pack.norms[Pack::kOfT];
    unscales_at(of_t, position_at(row, of_t.run))[p.unscale] = of_planes.inverse;
    factor = of_planes.factor;
  }
  auto* constants = reinterpret_cast<float*>(p.panel.constants.data + step * kConstantBytes);
  float* own = constants + column / 2 * 4 + column % 2;
  own[0] = (kIsScaled ? scale.inverse : bias) * factor, own[2] = bias * factor;
}

template <class Element>
__device__ void pack_norm(const NormPacking& norm) {
  const Matrix &gains = norm.layer.weight, &shifts = norm.layer.bias;
#pragma unroll 1
  for (int position = threadIdx.x; position < norm.positions; position += blockDim.x) {
    int channel = channel_at(position, norm.run), nearest = min(channel, norm.width - 1);
    PendingLoad pending[] = {{gains, nearest * gains.row}, {shifts, nearest * shifts.row}};
    float gain = gains.data ? pending[0].value(gains) : 1, shift = pending[1].value(shifts);
    float factor = std::is_same_v<Element, f16> ? Scale::of_channel(gain, shift).factor : 1;
    bool is_padding = channel >= norm.width;
    reinterpret_cast<float2*>(norm.table.data)[position] =
        is_padding         ? float2{}
        : norm.only_scales ? float2{factor, 1}
                           : float2{gain * factor, shift * factor};
    if (auto* unscaled = reinterpret_cast<float2*>(norm.unscaled_table.data))
      unscaled[position] = is_padding ? float2{} : float2{gain, shift};
    if (norm.has_unscales && is_padding) {
      *reinterpret_cast<float2*>(unscales_at(norm, position)) = {};
    }
  }
}

template <class Element, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 1) pack_kernel(const __grid_constant__ Pack pack) {
  constexpr int kNorms = Pack::kNorms, kThreads = 32 * kWarps;
  wait_for_previous_kernel();
  admit_next_kernel();
  if constexpr (std::is_same_v<Element, f16>) {
    auto* cleared = reinterpret_cast<uint4*>(pack.cleared.data);
    int64_t count = pack.cleared_bytes / sizeof(uint4);
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
      cleared[i] = {};
    }
  }
  if (blockIdx.x < kNorms) return pack_norm<Element>(pack.norms[blockIdx.x]);
  int block = blockIdx.x - kNorms;
  pack_row<Element>(pack, pack.packings[block % Pack::kPackings],
                    block / Pack::kPackings * kWarps + threadIdx.x / 32);
}

}  // namespace

void Pack::enqueue(const Call& call) const {
  static const Entry unscaled(pack_kernel<bf16, warps_of(DType::bf16)>),
      scaled(pack_kernel<f16, warps_of(DType::f16)>);
  Pack pack = *this;
  int rows = 0, warps = warps_of(dtype);
  for (Packing& p : pack.packings) {
    bind_all(call, p.layer, p.panel);
    rows = std::max(rows, p.panel.steps * p.step_rows);
  }
  for (NormPacking& norm : pack.norms) bind_all(call, norm.layer, norm.table, norm.unscaled_table);
  pack.cleared.bind(call);
  int64_t blocks =
      std::max<int64_t>(std::size(norms) + rows / warps * kPackings,
                        std::min<int64_t>(cleared_bytes / kClearedBytesPerBlock, 1024));
  (dtype == DType::f16 ? scaled : unscaled)
      .launch({unsigned(blocks), 32u * warps, 1, true}, &pack, call);
}

}  // namespace cudakern::pairwise
