// The kernels and the planning of trimul_plain.
//
// A block takes 16 pairs. It normalises them into shared memory, 128 channels at a time, and each
// thread sums one output channel for all 16. All intermediates are fp32, or fp64 for an fp64 x.
#include "core/driver.hpp"
#include "pairwise/access.cuh"
#include "trimul/composed.hpp"
#include "trimul/plain.hpp"

namespace cudakern::trimul {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 16;  // terms in a partial sum, since one long sum rounds more
constexpr int kWarpsPerTile = kTilePairs / kWarpPairs;

struct Params {
  Grid grid;
  PairTensor rows;  // what is normalised: x in the project stage, t in the output stage
  Layer norm;
  double eps;
  int h;
  Address gates;  // (pair, channel)
  int gate_width;

  PairTensor mask;
  Branch branches[2];
  Address planes[2];
  Layer g_out;

  Layer p_out;
  bool hidden_gate;
  PairTensor residual, out;
};

/// One block's pairs, normalised.
template <class Real>
class Rows {
 public:
  using Sums = Real[kWarpPairs];

  struct SharedStorage {
    Real mean[kWarpPairs], scale[kWarpPairs];
    Real values[kThreads][kWarpPairs];
  };

  __device__ Rows(const Params& params, const PairCoord& coord, SharedStorage& shared)
      : p_(params), coord_(coord), shared_(shared) {
    constexpr int kLanes = kThreads / kWarpPairs;
    int pair = threadIdx.x / kLanes, width = p_.rows.width;
    auto mean_of = [&](auto term) {
      double sum = 0;
      for (int k = threadIdx.x % kLanes; k < width; k += kLanes) sum += term(raw(pair, k));
      return sum_over_lanes<kLanes>(sum) / width;
    };
    double mean = mean_of([](double value) { return value; });
    double variance = mean_of([=](double value) { return (value - mean) * (value - mean); });
    __syncthreads();  // all threads have finished with the previous pairs
    if (threadIdx.x % kLanes == 0) {
      shared_.mean[pair] = mean;
      shared_.scale[pair] = rsqrt(variance + p_.eps);
    }
  }

  /// All threads call this. `gates`, if not null, multiply the normalised rows.
  __device__ void project(const Layer& layer, int channel, bool is_wanted, const Real* gates,
                          Sums& sums) const {
    int width = p_.rows.width;
    for (Real& sum : sums) sum = 0;
    for (int first = 0; first < width; first += kThreads) {
      __syncthreads();  // the moments are written, and the last values have been read
      if (int k = first + threadIdx.x; k < width) {
        Real gain = read<Real>(p_.norm.weight, k * p_.norm.weight.row, 1);
        Real shift = read<Real>(p_.norm.bias, k * p_.norm.bias.row);
        for (int i = 0; i < kWarpPairs; ++i) {
          Real value = (raw(i, k) - shared_.mean[i]) * shared_.scale[i] * gain + shift;
          shared_.values[threadIdx.x][i] = gates ? value * gates[i * width + k] : value;
        }
      }
      __syncthreads();
      int count = is_wanted ? min(kThreads, width - first) : 0;
      for (int run = 0; run < count; run += kRun) {
        Sums parts = {};
        for (int k = run; k < min(run + kRun, count); ++k) {
          const Matrix& w = layer.weight;
          Real weight = read<Real>(w, channel * w.row + (first + k) * w.column);
#pragma unroll
          for (int i = 0; i < kWarpPairs; ++i) parts[i] += weight * shared_.values[k][i];
        }
#pragma unroll
        for (int i = 0; i < kWarpPairs; ++i) sums[i] += parts[i];
      }
    }
    // The bias is added last, or each addition would round to a large bias's precision.
    Real bias = is_wanted ? read<Real>(layer.bias, channel * layer.bias.row) : 0;
    for (Real& sum : sums) sum += bias;
  }

 private:
  __device__ Real raw(int pair, int k) const {
    return read<Real>(p_.rows, coord_.offset(p_.grid, p_.rows, pair) + k * p_.rows.channel);
  }

  const Params& p_;
  const PairCoord& coord_;
  SharedStorage& shared_;
};

template <class Real>
__device__ Real sigmoid(Real value) {
  return 1 / (1 + exp(-value));
}

template <class Real>
__device__ void write(const TypedAddress& tensor, int64_t offset, Real value) {
  char* at = tensor.data + offset;
  if (tensor.dtype == DType::f16) *reinterpret_cast<half*>(at) = __float2half(value);
  if (tensor.dtype == DType::bf16) *reinterpret_cast<nv_bfloat16*>(at) = __float2bfloat16(value);
  if (tensor.dtype == DType::f32) *reinterpret_cast<float*>(at) = value;
  if (tensor.dtype == DType::f64) *reinterpret_cast<double*>(at) = value;
}

template <class Real>
__device__ void project(const Params& p, const PairCoord& coord, const Rows<Real>& rows,
                        Real* gates) {
  typename Rows<Real>::Sums values, logits;
  int64_t plane = int64_t{p.grid.item_tiles.divisor} * kTilePairs;
  for (int operand = 0; operand < 2; ++operand) {
    auto* planes = reinterpret_cast<Real*>(p.planes[operand].data);
    for (int first = 0; planes && first < p.h; first += kThreads) {
      int channel = first + threadIdx.x;
      rows.project(p.branches[operand].value, channel, channel < p.h, nullptr, values);
      rows.project(p.branches[operand].gate, channel, channel < p.h, nullptr, logits);
      for (int i = 0; channel < p.h && i < kWarpPairs; ++i) {
        Real mask = read<Real>(p.mask, coord.offset(p.grid, p.mask, i), 1);
        planes[(int64_t{coord.item} * p.h + channel) * plane + coord.pair + i] =
            coord.is_inside(p.grid, i) ? mask * sigmoid(logits[i]) * values[i] : 0;
      }
    }
  }
  for (int first = 0; p.gates.data && first < p.gate_width; first += kThreads) {
    int channel = first + threadIdx.x;
    rows.project(p.g_out, channel, channel < p.gate_width, nullptr, logits);
    for (int i = 0; channel < p.gate_width && i < kWarpPairs; ++i) {
      gates[i * p.gate_width + channel] = sigmoid(logits[i]);
    }
  }
}

template <class Real>
__device__ void output(const Params& p, const PairCoord& coord, const Rows<Real>& rows,
                       Real* gates) {
  typename Rows<Real>::Sums values;
  for (int first = 0; first < p.out.width; first += kThreads) {
    int channel = first + threadIdx.x;
    rows.project(p.p_out, channel, channel < p.out.width, p.hidden_gate ? gates : nullptr, values);
    for (int i = 0; channel < p.out.width && i < kWarpPairs && coord.is_inside(p.grid, i); ++i) {
      auto offset = [&](const PairTensor& in) {
        return coord.offset(p.grid, in, i) + channel * in.channel;
      };
      Real value = p.hidden_gate ? values[i] : values[i] * gates[i * p.gate_width + channel];
      write(p.out, offset(p.out), value + read<Real>(p.residual, offset(p.residual)));
    }
  }
}

template <class Real, bool kIsOutput>
__global__ void __launch_bounds__(kThreads) stage_kernel(const __grid_constant__ Params params) {
  __shared__ typename Rows<Real>::SharedStorage shared;
  for (int64_t i = blockIdx.x; i < int64_t{params.grid.tiles} * kWarpsPerTile; i += gridDim.x) {
    PairCoord coord(params.grid, i / kWarpsPerTile, i % kWarpsPerTile);
    Rows<Real> rows(params, coord, shared);
    Real* gates = reinterpret_cast<Real*>(params.gates.data) + i * kWarpPairs * params.gate_width;
    kIsOutput ? output(params, coord, rows, gates) : project(params, coord, rows, gates);
  }
}

template <class Real>
class PlainStages : public Stages {
 public:
  explicit PlainStages(const Update& update) : u_(update) {}

  Storage storage() const override {
    return {kDType, 1, kDType, u_.gate_width() * int64_t{sizeof(Real)}};
  }

  Step project(const Window& window, Planes full, Planes banded, Address gates) const override {
    Params params = params_of(window, window.crop(u_.x), u_.norm_in, gates);
    params.planes[0] = full.first, params.planes[1] = banded.first;
    return launch<false>(params);
  }

  Step output(const Window& window, Address t, Address gates) const override {
    return launch<true>(params_of(window, window.planes(t, kDType, u_.h), u_.norm_out, gates));
  }

 private:
  static constexpr DType kDType = sizeof(Real) == 8 ? DType::f64 : DType::f32;

  Params params_of(const Window& window, const PairTensor& rows, const Layer& norm,
                   Address gates) const {
    Params params{window.grid(), rows, norm, u_.eps, int(u_.h), gates, int(u_.gate_width())};
    params.mask = window.crop(u_.mask);
    params.branches[0] = full_operand(u_), params.branches[1] = banded_operand(u_);
    params.g_out = u_.g_out, params.p_out = u_.p_out;
    params.hidden_gate = u_.hidden_gate;
    if (u_.residual) params.residual = window.crop(u_.x);
    params.out = window.crop(u_.out);
    return params;
  }

  template <bool kIsOutput>
  static Step launch(const Params& fixed) {
    return [fixed](const Call& call) {
      static const Entry entry(stage_kernel<Real, kIsOutput>);
      Params p = fixed;
      bind_all(call, p.rows, p.norm, p.gates, p.mask, p.planes[0], p.planes[1], p.g_out, p.p_out,
               p.residual, p.out);
      for (Branch& branch : p.branches) bind_all(call, branch.value, branch.gate);
      entry.launch({blocks_for(int64_t{p.grid.tiles} * kWarpsPerTile, 1), kThreads}, &p, call);
    };
  }

  Update u_;
};

class Plain : public Pipeline {
 public:
  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    return estimate_plain(analyse(problem), device);
  }

 private:
  std::vector<Arguments> own_candidates(const Update&, const Device&) const override {
    return {Arguments{}};
  }

  std::unique_ptr<Stages> stages(const Update& update, const Device&, ArgumentReader&,
                                 WorkspaceLayout&) const override {
    if (update.precision == Precision::f64) return std::make_unique<PlainStages<double>>(update);
    return std::make_unique<PlainStages<float>>(update);
  }
};

class CatchAll : public Composite {
  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override {
    Update update = analyse(problem);
    if (update.scope == Scope::all) return pipeline_.candidates(problem, device);
    check_sizes(update);
    return {Arguments{}};
  }

  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override {
    return pipeline_.estimate(problem, device, arguments);
  }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    Update update = analyse(problem);
    if (update.scope == Scope::all) return pipeline_.compose(problem, device, arguments, delegate);
    return {compose_stage(update, device, arguments, delegate)};
  }

  Plain pipeline_;
};

}  // namespace

const Kernel& plain_kernel() {
  static const CatchAll kernel{};
  return kernel;
}

}  // namespace cudakern::trimul
