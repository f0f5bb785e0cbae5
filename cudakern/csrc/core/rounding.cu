// The kernel that rounds a problem's float32 weights to 16 bits, all in one launch.
#include <numeric>

#include "core/arguments.hpp"
#include "core/driver.hpp"
#include "core/overlap.cuh"
#include "core/pairs.cuh"
#include "core/requirement.hpp"
#include "core/rounding.hpp"

namespace cudakern {
namespace {

constexpr Requirement require{"rounding"};
constexpr int kThreads = 256, kRun = 8;  // a thread writes 16 bytes

struct RoundingParams {
  struct Task {
    RoundingPass::Source source;
    int64_t end_block;  // its blocks follow those of the task before
    const float* from;
    uint4* to;
  } tasks[RoundingPass::kMaxTensors];
};

/// Not inlined, because few weights have gaps.
__device__ __noinline__ float gather(const RoundingParams::Task& task, int64_t index) {
  const RoundingPass::Source& source = task.source;
  if (index >= source.count) return 0;
  int64_t offset = 0;
  for (int mode = 0; mode + 1 < source.modes; ++mode) {
    offset += index % source.extents[mode] * source.strides[mode];
    index /= source.extents[mode];
  }
  return task.from[offset + index * source.strides[source.modes - 1]];
}

/// The last run may end past its copy, within the workspace's padding.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    rounding_kernel(const __grid_constant__ RoundingParams params) {
  int64_t first_block = 0;
  const RoundingParams::Task* task = params.tasks;
  while (blockIdx.x >= task->end_block) first_block = task++->end_block;
  const RoundingPass::Source& source = task->source;
  int64_t run = (blockIdx.x - first_block) * kThreads + threadIdx.x, first = run * kRun;
  bool is_whole = source.modes == 1 && source.strides[0] == 1 && first + kRun <= source.count &&
                  reinterpret_cast<uintptr_t>(task->from) % sizeof(float4) == 0;
  wait_for_previous_kernel();
  admit_next_kernel();
  if (first >= source.count) return;

  float4 low, high;
  if (is_whole) {
    auto* from = reinterpret_cast<const float4*>(task->from + first);
    low = from[0], high = from[1];
  } else {
    auto at = [&](int i) { return gather(*task, first + i); };
    low = {at(0), at(1), at(2), at(3)}, high = {at(4), at(5), at(6), at(7)};
  }
  task->to[run] = {round_pair<Element>(low.x, low.y), round_pair<Element>(low.z, low.w),
                   round_pair<Element>(high.x, high.y), round_pair<Element>(high.z, high.w)};
}

/// Also gives `tensor` the strides of its copy, which stays broadcast where it is.
RoundingPass::Source source_of(int index, Tensor& tensor) {
  std::vector<int> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return tensor.strides[a] < tensor.strides[b]; });
  RoundingPass::Source source{index, 1, tensor.span_bytes() > 0, {1}, {1}};
  for (int dim : order) {
    int64_t extent = tensor.shape[dim], stride = tensor.strides[dim];
    if (extent <= 1 || stride == 0) continue;
    int last = source.modes - 1;
    if (source.extents[last] == 1) {
      source.extents[last] = extent, source.strides[last] = stride;
    } else if (stride == source.extents[last] * source.strides[last]) {
      source.extents[last] *= extent;
    } else {
      require(source.modes++ < RoundingPass::kMaxModes, "a tensor has too many strided dimensions");
      source.extents[last + 1] = extent, source.strides[last + 1] = stride;
    }
    tensor.strides[dim] = source.count;
    source.count *= extent;
  }
  return source;
}

}  // namespace

RoundingPass::RoundingPass(Problem given) : problem_(std::move(given)) {
  auto bits = static_cast<uint64_t>(option(problem_, "rounded"));
  problem_.options.erase("rounded");
  if (!bits) return;
  auto& tensors = problem_.tensors;
  for (int i = int(tensors.size()) - 1; i >= 0; --i) {
    if (tensors[i] && !(bits >> i & 1)) dtype_ = tensors[i]->dtype;
  }
  for (int i = 0; i < int(tensors.size()); ++i) {
    if (!(bits >> i & 1)) continue;
    require(tensors[i] && tensors[i]->dtype == DType::f32 && !tensors[i]->written &&
                dtype_ <= DType::bf16 && sources_.size() < kMaxTensors,
            "takes up to four float32 inputs of a 16-bit problem");
    sources_.push_back(source_of(i, *tensors[i]));
    tensors[i]->dtype = dtype_, tensors[i]->alignment = sizeof(uint4);
  }
}

double RoundingPass::microseconds(const Device& device) const {
  constexpr double kLaunchUs = 1, kBytesPerElement = 6, kShareOfPeak = 0.8;
  double elements = 0;
  for (const Source& source : sources_) elements += source.count;
  double seconds = elements * kBytesPerElement / (kShareOfPeak * device.bytes_per_second);
  return is_needed() ? kLaunchUs + 1e6 * seconds : 0;
}

Launches RoundingPass::before(Launches rest) const {
  if (!is_needed()) return rest;
  static const Entry to_bf16(rounding_kernel<bf16>), to_f16(rounding_kernel<f16>);
  const Entry* entry = dtype_ == DType::bf16 ? &to_bf16 : &to_f16;
  WorkspaceLayout workspace;
  workspace.reserve(rest.workspace_bytes);
  RoundingParams fixed{};
  std::vector<int64_t> offsets;
  int64_t blocks = 0;
  for (const Source& source : sources_) {
    fixed.tasks[offsets.size()] = {source, blocks += ceil_div(source.count, kThreads * kRun)};
    offsets.push_back(workspace.reserve(source.count * dtype_bytes(dtype_)));
  }
  auto enqueue = [=, count = problem_.tensors.size()](const Call& call) {
    RoundingParams params = fixed;
    std::vector<void*> tensors(call.tensors, call.tensors + count);
    for (size_t i = 0; i < offsets.size(); ++i) {
      RoundingParams::Task& task = params.tasks[i];
      task.from = static_cast<const float*>(tensors[task.source.index]);
      task.to = reinterpret_cast<uint4*>(call.workspace + offsets[i]);
      tensors[task.source.index] = task.to;
    }
    if (blocks) entry->launch({unsigned(blocks), kThreads, 1, true}, &params, call);
    rest.enqueue({tensors.data(), call.workspace, call.stream, call.ordinal});
  };
  return {workspace.bytes(), enqueue};
}

}  // namespace cudakern
