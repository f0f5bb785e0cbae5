// The held variants' checks, cost estimate and launches: see held.hpp.
#include "trimul_grad/held.hpp"

#include <cfloat>

#include "core/tensor_map.hpp"
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {

void Held::check(const Gradient& g) const {
  check_wgmma(g, width_);
  if (g.scope == Scope::output && g.h % 2) throw Refusal("needs an even H");
  const PairTensor& dy = g.residual_grad.slot == Address::kAbsent ? g.upstream : g.residual_grad;
  for (const PairTensor& pairs : {g.x, g.upstream, dy, g.out}) {
    if (pairs.dtype == DType::f16) throw Refusal("takes bfloat16 or float32, not float16");
    if (!pairs.vectors) throw Refusal("needs contiguous channels, in aligned runs of 16 bytes");
  }
  OperandFormat{false, DType::bf16, 1}.check_dropout(g.dropout, g.upstream);
  if (dy.dtype != g.x.dtype && (g.scope == Scope::project || g.x.dtype == DType::bf16)) {
    throw Refusal("needs a gradient of x's dtype");
  }
  for (const PairTensor& pairs : {g.x, g.mask, g.upstream, dy, g.out}) {
    if (std::max(pairs.row, pairs.column) >> 32) {
      throw Refusal("needs rows and columns less than 4 GiB apart");
    }
  }
}

std::vector<Arguments> Held::candidates(const Problem& problem, const Device&) const {
  check(analyse(problem));
  return {Arguments{}};
}

double Held::estimate(const Problem& problem, const Device& device, const Arguments&) const {
  return estimate_gradient(analyse(problem), device, width_, /*tensors=*/7, /*launches=*/2);
}

Launches Held::plan(const Problem& problem, const Device& device, const Arguments& given) const {
  Gradient g = analyse(problem);
  check(g);
  ArgumentReader(given).finish();
  WorkspaceLayout workspace;
  auto reserve = [&](int64_t bytes) { return Address::in_workspace(workspace.reserve(bytes)); };
  Window all = full_window(g);
  int blocks = std::min<int64_t>(device.sm_count, all.tiles());
  int c = g.c, h = g.h;
  int panel_steps = width_ / kStepColumns, step_bytes = width_ / kSlabChannels * kSlabBytes;
  int64_t matrix = width_ * width_;
  bool is_output = g.scope == Scope::output;
  int branches = is_output ? 1 : 2;
  const Entry* entry = entries_[is_output][g.x.dtype == DType::f32];
  TensorMapShape map{dtype_bytes(DType::bf16),
                     {all.plane(), h, g.items, 1},
                     {all.plane(), all.plane() * h},
                     {kTilePairs, width_}};

  Pack pack{DType::bf16, 1};
  pack.norms[Pack::kOfX] = {g.norm_in, c, g.x.run, width_, reserve(width_ * kEntryBytes)};
  pack.norms[Pack::kOfT] = {g.norm_out, h, kNaturalRun, width_, reserve(width_ * kEntryBytes)};
  int warps = blocks * kThreads / 32;
  Address norm_sums = g.needs_param_grads ? reserve(warps * 2 * width_ * sizeof(float)) : Address{};
  std::vector<PartialGrads> partials(2 * branches);
  std::vector<Step> steps(1);
  for (int branch = 0; branch < branches; ++branch) {
    BranchParams fixed{};
    fixed.grid = all.grid(), fixed.x = g.x, fixed.out = g.out;
    if (branch == branches - 1) fixed.norm_sums = norm_sums;
    // The padding of t has no variance, and must stay finite where eps is 0.
    fixed.eps = g.eps, fixed.t_eps = std::max<float>(g.eps, 2 * FLT_MIN);
    if (is_output) {
      fixed.dy = g.upstream, fixed.dropout = g.dropout;
      fixed.t.width = h, fixed.t.run = kNaturalRun;
    } else {
      fixed.is_last = branch == 1;
      fixed.mask = g.mask, fixed.mask_grad = g.mask_grad, fixed.residual = g.residual_grad;
      fixed.prior_grad = fixed.is_last ? g.out : g.upstream;
    }
    if (g.needs_param_grads) {
      fixed.products = reserve(blocks * 2 * matrix * sizeof(float));
      fixed.biases = reserve(blocks * 2 * width_ * sizeof(float));
    }
    Branch layers = is_output ? Branch{g.p_out, g.g_out} : branch == 0 ? g.a : g.b;
    for (Projection projection : {kValue, kGate}) {
      const Layer& layer = projection == kGate ? layers.gate : layers.value;
      fixed.is_biased |= layer.is_biased();
      int norm = is_output && projection == kValue ? Pack::kOfT : Pack::kOfX;
      int row_run = is_output ? g.upstream.run : kNaturalRun;
      fixed.panels[projection] = {reserve(panel_steps * step_bytes),
                                  reserve(panel_steps * kConstantBytes),
                                  pack.norms[norm].table,
                                  panel_steps,
                                  step_bytes,
                                  width_ * kEntryBytes};
      pack.packings[projection * branches + branch] = {
          layer, norm, is_output ? c : h, row_run, fixed.panels[projection], 0, kStepColumns};
      partials[projection * branches + branch] = {
          {fixed.products.after(projection * matrix * sizeof(float)), blocks, 2 * matrix},
          {fixed.biases.after(projection * width_ * sizeof(float)), blocks, 2 * width_},
          width_,
          row_run,
          pack.norms[norm].run};
    }
    steps.push_back([=](const Call& call) {
      BranchParams p = fixed;
      bind_all(call, p.x, p.mask, p.dy, p.dropout, p.prior_grad, p.residual, p.out, p.mask_grad,
               p.panels[kValue], p.panels[kGate], p.products, p.biases, p.norm_sums);
      p.planes_map = map.encode(call.tensors[kPlanes + branch]);
      if (is_output) p.dt_map = map.encode(call.tensors[kAuxOutput]);
      entry->launch({unsigned(blocks), kThreads, 1, true}, &p, call);
    });
  }
  steps.front() = [pack](const Call& call) { pack.enqueue(call); };
  PartialGrads norm{{norm_sums, warps, 2 * width_}, {}, width_};
  norm.depth_run = pack.norms[is_output ? Pack::kOfT : Pack::kOfX].run;
  if (g.needs_param_grads) steps.push_back(finish_sums(g, norm, partials));
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace cudakern::trimul_grad
