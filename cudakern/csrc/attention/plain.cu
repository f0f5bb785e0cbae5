// attention_plain. A warp takes one query and up to kMaxWidthInPlace channels of its result. Each
// lane computes the logit of one of 32 keys, and then the lanes divide the channels.
#include "attention/elements.cuh"
#include "attention/mask.cuh"
#include "core/arguments.hpp"
#include "core/driver.hpp"

namespace cudakern::attention {
namespace {

constexpr int kWarps = 4, kLaneChannels = kMaxWidthInPlace / 32;

struct PlainParams {
  Attention attention;
  int pieces;  // of a result's channels
  int64_t warps;
};

template <class Element>
__device__ void attend(const Attention& a, int batch, int row, int head, int query, int first) {
  using Real = Real<Element>;
  auto at = [](const HeadTensor& of, int64_t offset, int channel) {
    return read_rounded<Element>(of, offset + channel * of.channel);
  };
  RowMask mask(a, batch, row);
  int lane = threadIdx.x % 32;
  Real peak = std::numeric_limits<Real>::lowest(), total = 0, sums[kLaneChannels] = {};
  for (int step = 0; step < a.keys; step += 32) {
    Real logit = -INFINITY;
    if (int key = step + lane; key < a.keys) {
      int64_t q = a.q.offset(batch, row, head, query), k = a.k.offset(batch, row, head, key);
      Real product = 0;
      for (int i = 0; i < a.width; ++i) product += at(a.q, q, i) * at(a.k, k, i);
      Real bias = read<Real>(a.bias, a.bias.offset(batch, 0, head, query) + key * a.bias.channel);
      logit = mask.keeps(key) ? product * Real(a.scale) + bias : kMaskedLogit;
    }
    Real higher = fmax(peak, logit);
    for (int i = 1; i < 32; i *= 2) higher = fmax(higher, __shfl_xor_sync(~0u, higher, i));
    Real ratio = exp(peak - higher), own = exp(logit - higher), parts[kLaneChannels] = {};
    for (int i = 0; i < min(32, a.keys - step); ++i) {
      Real weight = __shfl_sync(~0u, own, i);
#pragma unroll
      for (int j = 0; j < kLaneChannels; ++j) {
        int channel = min(first + 32 * j + lane, a.width - 1);
        parts[j] += weight * at(a.v, a.v.offset(batch, row, head, step + i), channel);
      }
    }
    peak = higher, total = total * ratio + sum_over_lanes<32>(own);
#pragma unroll
    for (int j = 0; j < kLaneChannels; ++j) sums[j] = sums[j] * ratio + parts[j];
  }
  char* out = a.out.data + a.out.offset(batch, row, head, query);
#pragma unroll
  for (int j = 0; j < kLaneChannels; ++j) {
    if (int channel = first + 32 * j + lane; channel < a.width) {
      *reinterpret_cast<Element*>(out + channel * a.out.channel) =
          Element(a.keys == 0 || mask.has_no_length() ? 0 : sums[j] / total);
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(32 * kWarps) query_kernel(const __grid_constant__ PlainParams p) {
  const Attention& a = p.attention;
  for (int64_t warp = blockIdx.x * kWarps + threadIdx.x / 32; warp < p.warps;
       warp += gridDim.x * kWarps) {
    int64_t batch = warp;
    int piece = take_index(batch, p.pieces), query = take_index(batch, a.queries);
    int head = take_index(batch, a.heads), row = take_index(batch, a.rows);
    attend<Element>(a, batch, row, head, query, piece * kMaxWidthInPlace);
  }
}

class Plain : public Kernel {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    analyse(problem);
    return {{}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    constexpr double kLaunchUs = 4, kProductsPerSmUs = 2e3;
    Attention a = analyse(problem);
    return kLaunchUs + a.logits() * (a.width + 32) / (kProductsPerSmUs * device.sm_count);
  }

  Launches plan(const Problem& problem, const Device&, const Arguments& arguments) const override {
    ArgumentReader(arguments).finish();
    Attention a = analyse(problem);
    int pieces = ceil_div(a.width, kMaxWidthInPlace);
    PlainParams fixed{a, pieces, int64_t{pieces} * a.queries * a.heads * a.rows * a.batch};
    if (fixed.warps == 0) throw Refusal("needs a result that is not empty");
    const Entry* entry = with_element(a.out.dtype, [](auto element) {
      static const Entry entry(query_kernel<decltype(element)>);
      return &entry;
    });
    return {0, [=](const Call& call) {
              PlainParams p = fixed;
              p.attention.bind(call);
              entry->launch({blocks_for(p.warps, kWarps), 32 * kWarps}, &p, call);
            }};
  }
};

}  // namespace

const Kernel& plain_kernel() {
  static const Plain kernel;
  return kernel;
}

}  // namespace cudakern::attention
