// Checks a trimul_grad problem and reads it into a Gradient, and has the variants' cost model.
#include "trimul_grad/gradient.hpp"

#include "core/requirement.hpp"
#include "pairwise/cost.hpp"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {
namespace {

constexpr Requirement require{"trimul_grad"};

bool is_dense(const std::optional<Tensor>& tensor, DType dtype, const std::vector<int64_t>& shape) {
  return tensor->dtype == dtype && tensor->shape == shape && tensor->is_dense();
}

}  // namespace

Gradient analyse(const Problem& problem) {
  const auto& tensors = problem.tensors;
  require(tensors.size() == kXGrad + 1 && tensors[kUpstream],
          "takes a stage's inputs, four more, and three results");
  Gradient g{analyse_stage(problem, kXGrad), stage_pair_tensor(problem, kUpstream)};
  bool is_project = g.scope == Scope::project;
  require(g.out.dtype == g.x.dtype, "dx must have the dtype of x");
  auto is_narrow = [](DType of) {
    return of == DType::f16 || of == DType::bf16 || of == DType::f32;
  };
  auto suits_dy = [&](DType of) {
    return of == g.x.dtype || (is_narrow(g.x.dtype) && is_narrow(of));
  };
  require(is_project ? g.upstream.dtype == g.x.dtype : suits_dy(g.upstream.dtype),
          "the upstream gradient's dtype is unfit");
  if (tensors[kResidualGrad]) {
    g.residual_grad = stage_pair_tensor(problem, kResidualGrad);
    require(is_project && suits_dy(g.residual_grad.dtype), "the residual's gradient is unfit");
  }
  if (!is_project) g.dropout = stage_pair_tensor(problem, kDropout);
  check_planes(problem, g, kPlanes);
  check_planes(problem, g, is_project ? kPlanes + 1 : kAuxOutput);

  DType real = g.precision == Precision::f64 ? DType::f64 : DType::f32;
  if (is_project && tensors[kAuxOutput]) {
    require(is_dense(tensors[kAuxOutput], real, {g.items, g.rows, g.n}), "dmask is unfit");
    int bytes = dtype_bytes(real);
    g.mask_grad = {{{kAuxOutput}, real, bytes}, g.rows * g.n * bytes, g.n * bytes, bytes, 0, 1};
  }
  g.needs_param_grads = tensors[kSums].has_value();
  require(!g.needs_param_grads || is_dense(tensors[kSums], real, {sums_size(g)}), "sums is unfit");
  return g;
}

void check_wgmma(const Gradient& g, int max_width) {
  check_sizes(g);
  if (g.precision != Precision::bf16) {
    throw Refusal("computes to bf16, not " + precision_name(g.precision));
  }
  if (std::max(g.c, g.h) > max_width) {
    throw Refusal("takes C and H up to " + std::to_string(max_width));
  }
  if (g.scope == Scope::output && g.hidden_gate) throw Refusal("does not take a hidden gate");
}

double estimate_gradient(const Gradient& g, const Device& device, double width, int tensors,
                         int launches) {
  constexpr int kGemms = 9;  // of width x width for each pair
  double memory_seconds = 2 * width * tensors / device.bytes_per_second;
  double math_seconds = 2 * kGemms * width * width / (kWgmmaFlopsPerSm * device.sm_count);
  return launches * kLaunchUs + 1e6 * g.pairs() * std::max(memory_seconds, math_seconds);
}

Traits traits(const Problem& problem) {
  Gradient g = analyse(problem);
  bool is_project = g.scope == Scope::project;
  return {{"stage", is_project ? "project" : "emit"},
          {"dtype", dtype_name(g.x.dtype)},
          {"grad_dtype", dtype_name(g.upstream.dtype)},
          {"precision", precision_name(g.precision)},
          {"gate", g.hidden_gate && !is_project ? "hidden" : "output"},
          {"aligned", int64_t{g.x.vectors && g.upstream.vectors}},
          {"trains", int64_t{g.needs_param_grads}},
          {"batch", g.items},
          {"rows", g.rows},
          {"n", g.n},
          {"c", g.c},
          {"h", g.h}};
}

}  // namespace cudakern::trimul_grad
