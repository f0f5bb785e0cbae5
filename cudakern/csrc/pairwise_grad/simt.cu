// pairwise_grad_simt. So few heads need no tensor cores: a lane holds four channels of every head's
// weights and of their gradients, and its warp takes a few pairs at a time.
#include "core/aligned_vector.cuh"
#include "core/overlap.cuh"
#include "core/prefetch.cuh"
#include "pairwise/access.cuh"
#include "pairwise/cost.hpp"
#include "pairwise/stage.hpp"
#include "pairwise_grad/gradient.hpp"

namespace cudakern::pairwise_grad {
namespace {

constexpr int kWarps = 8, kHeads = 16, kEach = 4, kWidth = 32 * kEach;
constexpr int kPairs = 4;  // whose loads and shuffles overlap
/// A warp's partial gradients: the norm's two rows, a row for each head, and then their biases.
constexpr int kWeightsAt = 2 * kWidth, kBiasesAt = kWeightsAt + kHeads * kWidth;
constexpr int kPartSize = kBiasesAt + kHeads;

struct SimtParams {
  Grid grid;
  PairTensor x, dy, dx;
  Layer norm, layer;
  float eps;
  Address parts;  // absent if no parameter needs a gradient
};

using Channels = float[kEach];

template <class Stored>
class WarpBackward {
  using Vector = AlignedVector<Stored, kEach>;
  using Upstream = float[kWarpPairs][kHeads + 4];  // the padding avoids bank conflicts

 public:
  __device__ explicit WarpBackward(const SimtParams& p) : p_(p) {
    auto at = [&](const Matrix& of, int64_t offset, float absent) {
      return is_active() ? read<float>(of, offset, absent) : 0;
    };
    const auto& [gains, shifts] = p.norm;
    const Matrix& w = p.layer.weight;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      int channel = lane() * kEach + i;
      gains_[i] = at(gains, channel * gains.row, 1),
      shifts_[i] = at(shifts, channel * shifts.row, 0);
    }
    // Through shared memory, so that the loop need not be unrolled.
    __shared__ Channels weights[kHeads][32];
    for (int i = threadIdx.x; i < kHeads * kWidth; i += blockDim.x) {
      int head = i / kWidth, channel = i % kWidth;
      bool is_real = head < p.dy.width && channel < p.x.width;
      weights[head][channel / kEach][channel % kEach] =
          is_real ? read<float>(w, head * w.row + channel * w.column) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kHeads * kEach; ++i)
      weights_[i / kEach][i % kEach] = weights[i / kEach][lane()][i % kEach];
  }

  __device__ void run() {
    __shared__ alignas(16) Upstream upstream[kWarps];
    int warp = blockIdx.x * kWarps + threadIdx.x / 32, stride = gridDim.x * kWarps / 4;
    for (int tile = warp / 4; tile < p_.grid.tiles; tile += stride) {
      PairCoord coord(p_.grid, tile, warp % 4);
      prefetch(PairCoord(p_.grid, min(tile + stride, p_.grid.tiles - 1), warp % 4));
      read_upstream(coord, upstream[warp % kWarps]);
#pragma unroll 1
      for (int first = 0; first < kWarpPairs; first += kPairs)
        differentiate(coord, first, upstream[warp % kWarps]);
    }
    if (p_.parts.data) write(reinterpret_cast<float*>(p_.parts.data) + warp * kPartSize);
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  __device__ bool is_active() const { return lane() * kEach < p_.x.width; }

  /// Half of the lanes take the first half of the heads, and of x's lines.
  __device__ const char* upstream_at(const PairCoord& coord, int i) const {
    int head = min(lane() / kWarpPairs * (kHeads / 2) + i, p_.dy.width - 1);
    return p_.dy.data + coord.offset(p_.grid, p_.dy, lane() % kWarpPairs) + head * p_.dy.channel;
  }

  __device__ void prefetch(const PairCoord& coord) const {
    const char* pair = p_.x.data + coord.offset(p_.grid, p_.x, lane() % kWarpPairs);
    for (int i = lane() / kWarpPairs * 128; i < p_.x.width * sizeof(Stored); i += 256)
      prefetch_line(pair + i);
    prefetch_line(upstream_at(coord, lane() % (kHeads / 2)));
  }

  /// Padding gets zeros.
  __device__ void read_upstream(const PairCoord& coord, Upstream& to) {
    int pair = lane() % kWarpPairs, first = lane() / kWarpPairs * (kHeads / 2);
    float values[kHeads / 2];
    auto read_as = [&](auto stored) {
#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i)
        values[i] = *reinterpret_cast<const decltype(stored)*>(upstream_at(coord, i));
    };
    DType dtype = p_.dy.dtype;
    dtype == DType::f32 ? read_as(f32{}) : dtype == DType::f16 ? read_as(f16{}) : read_as(bf16{});
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeads / 2; ++i) {
      bool is_real = coord.is_inside(p_.grid, pair) && first + i < p_.dy.width;
      bias_grads_[i] += to[pair][first + i] = is_real ? values[i] : 0;
    }
    __syncwarp();
  }

  __device__ float mean_of(float own) const { return sum_over_lanes<32>(own) * inverse_width_; }

  __device__ void differentiate(const PairCoord& coord, int first, const Upstream& upstream) {
    auto own = [&](const PairTensor& pairs, int pair) {
      char* at = pairs.data + coord.offset<uint32_t>(p_.grid, pairs, first + pair);
      __builtin_assume(__isGlobal(at));
      return reinterpret_cast<Stored*>(at) + lane() * kEach;
    };
    Vector given[kPairs] = {};
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if (is_active()) given[pair] = Vector::load(own(p_.x, pair));
    }
    Channels found[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair)
      differentiate(given[pair], upstream[first + pair], found[pair]);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if (is_active() && coord.is_inside(p_.grid, first + pair))
        Vector::round(found[pair]).store(own(p_.dx, pair));
    }
  }

  /// The moments are taken about a first estimate of the mean.
  __device__ float normalise(const Vector& x, Channels& normed) const {
    float pivot = mean_of((x[0] + x[1]) + (x[2] + x[3])), sum = 0, squares = 0;
    if (!is_active()) pivot = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      normed[i] = x[i] - pivot, sum += normed[i], squares += normed[i] * normed[i];
    float mean = mean_of(sum), scale = rsqrtf(mean_of(squares) - mean * mean + p_.eps);
    for (float& each : normed) each = (each - mean) * scale;
    return scale;
  }

  __device__ void differentiate(const Vector& x, const float* upstream, Channels& dx) {
    Channels normed, dz{};
    float scale = normalise(x, normed), sum = 0, along = 0;
#pragma unroll
    for (int i = 0; i < kHeads * kEach; ++i) {
      int head = i / kEach, own = i % kEach;
      float grad = (&reinterpret_cast<const float4*>(upstream)[head / 4].x)[head % 4];
      dz[own] += grad * weights_[head][own];
      weight_grads_[head][own] += grad * (normed[own] * gains_[own] + shifts_[own]);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      norm_grads_[0][i] += dz[i] * normed[i], norm_grads_[1][i] += dz[i];
      dz[i] *= gains_[i], sum += dz[i], along += dz[i] * normed[i];
    }
    sum = mean_of(sum), along = mean_of(along);
#pragma unroll
    for (int i = 0; i < kEach; ++i) dx[i] = (dz[i] - sum - normed[i] * along) * scale;
  }

  __device__ void write(float* part) const {
#pragma unroll
    for (int row = 0; row < 2 + kHeads; ++row) {
      const Channels& own = row < 2 ? norm_grads_[row] : weight_grads_[row - 2];
      AlignedVector<float, kEach>::round(own).store(part + row * kWidth + lane() * kEach);
    }
#pragma unroll
    for (int i = 0; i < kHeads / 2; ++i) {
      float sum = sum_over_lanes<kWarpPairs>(bias_grads_[i]);
      if (lane() % kWarpPairs == 0) part[kBiasesAt + lane() / kWarpPairs * (kHeads / 2) + i] = sum;
    }
  }

  const SimtParams& p_;
  float inverse_width_ = 1.f / p_.x.width;
  Channels gains_, shifts_, weights_[kHeads];
  Channels norm_grads_[2] = {}, weight_grads_[kHeads] = {};
  float bias_grads_[kHeads / 2] = {};
};

template <class Stored>
__global__ void __launch_bounds__(32 * kWarps, 1)
    heads_kernel(const __grid_constant__ SimtParams p) {
  wait_for_previous_kernel();
  WarpBackward<Stored>(p).run();
}

class Simt : public Kernel {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    accepted(problem);
    return {{}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    constexpr double kPairsPerSmUs = 20;
    double pairs = analyse(problem).modes.window().tiles() * kTilePairs;
    return 2 * kLaunchUs + pairs / (kPairsPerSmUs * device.sm_count);
  }

  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override {
    static const Entry of_bf16(heads_kernel<bf16>), of_f16(heads_kernel<f16>),
        of_f32(heads_kernel<f32>);
    ArgumentReader(arguments).finish();
    Gradient g = accepted(problem);
    const Entry& entry = g.x.dtype == DType::f32   ? of_f32
                         : g.x.dtype == DType::f16 ? of_f16
                                                   : of_bf16;
    Window window = g.modes.window();
    int blocks = std::min<int64_t>(device.sm_count, ceil_div(window.tiles(), kWarps / 4));
    WorkspaceLayout workspace;
    SimtParams fixed{window.grid(), g.x, g.dy, g.dx, g.norm, g.first[0], float(g.eps)};
    if (g.trains) {
      fixed.parts =
          Address::in_workspace(workspace.reserve(blocks * kWarps * kPartSize * sizeof(float)));
    }
    std::vector<Step> steps{[=, &entry](const Call& call) {
      SimtParams p = fixed;
      bind_all(call, p.x, p.dy, p.dx, p.norm, p.layer, p.parts);
      entry.launch({unsigned(blocks), 32 * kWarps, 1, true}, &p, call);
    }};
    auto parts = [&](int first) {
      return PartialSums{fixed.parts.after(first * sizeof(float)), blocks * kWarps, kPartSize};
    };
    if (g.trains) {
      steps.push_back(finish_sums(g, {parts(0), {}, kWidth},
                                  {{parts(kWeightsAt), parts(kBiasesAt), kWidth}}, {}));
    }
    return {workspace.bytes(), in_order(std::move(steps))};
  }

 private:
  static Gradient accepted(const Problem& problem) {
    Gradient g = analyse(problem);
    if (g.op != Op::pair_bias) throw Refusal("takes only pair_bias");
    if (g.precision == Precision::f64) throw Refusal("does not compute in float64");
    if (g.x.width > kWidth || g.dy.width > kHeads) throw Refusal("takes C up to 128, and 16 heads");
    g.modes.window().check();
    for (const PairTensor& pairs : {g.x, g.dx})
      OperandFormat{true, g.x.dtype, 1}.check(pairs, true);
    return g;
  }
};

}  // namespace

const Kernel& simt_kernel() {
  static const Simt kernel;
  return kernel;
}

}  // namespace cudakern::pairwise_grad
