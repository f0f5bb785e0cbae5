// attention_grad_plain. In each launch a warp takes one position, and its lanes divide the
// positions over which that one's result is summed.
#include "attention/elements.cuh"
#include "attention/mask.cuh"
#include "attention_grad/gradient.hpp"
#include "core/arguments.hpp"
#include "core/driver.hpp"

namespace cudakern::attention_grad {
namespace {

constexpr int kWarps = 4;

enum class Result { statistics, dq, dk, dv, dbias };

struct PlainParams {
  Gradient gradient;
  Address statistics;  // (batch, row, head, query)
  Result result;
  int rows, positions, pieces;  // a piece is 32 channels, or for dbias 32 keys
  int64_t warps;
};

/// One row of one head.
template <class Element>
class Head {
  using Real = std::conditional_t<sizeof(Element) == 2, float, double>;  // its sums are long

 public:
  struct Statistics {
    Real peak, total, delta;
  };

  __device__ Head(const PlainParams& p, int batch, int row, int head)
      : g_(p.gradient), batch_(batch), row_(row), head_(head), mask_(g_, batch, row) {
    statistics_ = reinterpret_cast<Statistics*>(p.statistics.data) +
                  ((int64_t{batch} * g_.rows + row) * g_.heads + head) * g_.queries;
  }

  __device__ void measure(int query) const {
    Real peak = std::numeric_limits<Real>::lowest(), total = 0, weighted = 0;
    for (int key = lane(); key < g_.keys; key += 32) peak = fmax(peak, logit(query, key));
    for (int i = 1; i < 32; i *= 2) peak = fmax(peak, __shfl_xor_sync(~0u, peak, i));
    for (int key = lane(); key < g_.keys; key += 32) {
      Real weight = exp(logit(query, key) - peak);
      total += weight, weighted += weight * product(g_.out, query, g_.v, key);
    }
    total = sum_over_lanes<32>(total), weighted = sum_over_lanes<32>(weighted);
    if (lane() == 0) statistics_[query] = {peak, total, weighted / total};
  }

  __device__ Real weight(int query, int key) const {
    if (mask_.has_no_length()) return 0;
    return exp(logit(query, key) - statistics_[query].peak) / statistics_[query].total;
  }

  __device__ Real logit_grad(int query, int key) const {
    if (!mask_.keeps(key)) return 0;
    return weight(query, key) * (product(g_.out, query, g_.v, key) - statistics_[query].delta);
  }

  /// A lane writes one channel of dq, dk or dv.
  __device__ void write(Result result, int position, int channel) const {
    bool is_dq = result == Result::dq, is_dv = result == Result::dv;
    const HeadTensor& lines = is_dq ? g_.k : is_dv ? g_.out : g_.q;
    const HeadTensor& to = is_dq ? g_.dq : is_dv ? g_.dv : g_.dk;
    int count = is_dq ? g_.keys : g_.queries;
    Real sum = 0;
    for (int first = 0; first < count; first += 32) {
      int other = min(first + lane(), count - 1);
      int query = is_dq ? position : other, key = is_dq ? other : position;
      Real own = is_dv ? weight(query, key) : logit_grad(query, key), part = 0;
      for (int i = 0; i < min(32, count - first); ++i) {
        part += __shfl_sync(~0u, own, i) * at(lines, first + i, min(channel, g_.width - 1));
      }
      sum += part;
    }
    if (channel >= g_.width) return;
    write_element(to, offset(to, position, channel), sum * Real(is_dv ? 1 : g_.scale));
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }

  __device__ int64_t offset(const HeadTensor& of, int position, int channel) const {
    return of.offset(batch_, row_, head_, position) + channel * of.channel;
  }

  __device__ Real at(const HeadTensor& of, int position, int channel) const {
    return read_rounded<Element>(of, offset(of, position, channel));
  }

  __device__ Real product(const HeadTensor& left, int query, const HeadTensor& right,
                          int key) const {
    Real sum = 0;
    for (int i = 0; i < g_.width; ++i) sum = fma(at(left, query, i), at(right, key, i), sum);
    return sum;
  }

  /// It has the same bits wherever it is computed.
  __device__ Real logit(int query, int key) const {
    if (!mask_.keeps(key)) return kMaskedLogit;
    Real bias = read<Real>(g_.bias, offset(g_.bias, query, key));
    return fma(product(g_.q, query, g_.k, key), Real(g_.scale), bias);
  }

  const Gradient& g_;
  int batch_, row_, head_;
  RowMask mask_;
  Statistics* statistics_;
};

template <class Element>
__global__ void __launch_bounds__(32 * kWarps)
    position_kernel(const __grid_constant__ PlainParams p) {
  const Gradient& g = p.gradient;
  for (int64_t warp = blockIdx.x * kWarps + threadIdx.x / 32; warp < p.warps;
       warp += gridDim.x * kWarps) {
    int64_t batch = warp;
    int piece = take_index(batch, p.pieces), position = take_index(batch, p.positions);
    int head = take_index(batch, g.heads), row = take_index(batch, p.rows);
    int own = 32 * piece + threadIdx.x % 32;
    if (p.result == Result::statistics) {
      Head<Element>(p, batch, row, head).measure(position);
    } else if (p.result != Result::dbias) {
      Head<Element>(p, batch, row, head).write(p.result, position, own);
    } else if (own < g.keys) {
      double sum = 0;
      for (; row < g.rows; ++row)
        sum += Head<Element>(p, batch, row, head).logit_grad(position, own);
      write_element(g.dbias, g.dbias.offset(batch, 0, head, position) + own * g.dbias.channel, sum);
    }
  }
}

class Plain : public Kernel {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    analyse(problem);
    return {{}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    constexpr double kLaunchesUs = 20, kProductsPerSmUs = 3e2;
    Gradient g = analyse(problem);
    return kLaunchesUs + g.logits() * (g.width + 32) / (kProductsPerSmUs * device.sm_count);
  }

  Launches plan(const Problem& problem, const Device&, const Arguments& arguments) const override {
    ArgumentReader(arguments).finish();
    Gradient g = analyse(problem);
    const Entry* entry = with_element(g.out.dtype, [](auto element) {
      static const Entry entry(position_kernel<decltype(element)>);
      return &entry;
    });
    int64_t heads = int64_t{g.batch} * g.heads, real_bytes = g.out.element_bytes == 2 ? 4 : 8;
    std::vector<Step> steps;
    auto add = [&](Result result, int rows, int positions, int width) {
      int pieces = ceil_div(width, 32);
      PlainParams fixed{g,      Address::in_workspace(0),         result, rows, positions,
                        pieces, heads * rows * positions * pieces};
      steps.push_back([=](const Call& call) {
        PlainParams p = fixed;
        bind_all(call, p.gradient, p.statistics);
        entry->launch({blocks_for(p.warps, kWarps), 32 * kWarps}, &p, call);
      });
    };
    add(Result::statistics, g.rows, g.queries, 1), add(Result::dq, g.rows, g.queries, g.width);
    if (g.needs_keys()) {
      add(Result::dk, g.rows, g.keys, g.width), add(Result::dv, g.rows, g.keys, g.width);
    }
    if (g.needs_bias()) add(Result::dbias, 1, g.queries, g.keys);
    return {heads * g.rows * g.queries * 3 * real_bytes, in_order(std::move(steps))};
  }
};

}  // namespace

const Kernel& plain_kernel() {
  static const Plain kernel;
  return kernel;
}

}  // namespace cudakern::attention_grad
