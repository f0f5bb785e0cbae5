// Plans the ops of a folding model: those of the Pairformer, and of the MSA module.
#include <algorithm>
#include <cmath>

#include "c/request.hpp"
#include "trimul/update.hpp"

using namespace cudakern;
using namespace cudakern::c;

namespace {

constexpr unsigned kPrecisionFlags = CUDAKERN_ALLOW_TF32 | CUDAKERN_ALLOW_BF16;
constexpr unsigned kUpdateFlags = kPrecisionFlags | CUDAKERN_ADD_RESIDUAL | CUDAKERN_IN_PLACE;

struct Input {
  const char* name;
  bool is_required = true;
};
constexpr bool kOptional = false;

/// For an op that starts with a norm of its first input. `tensors` holds the inputs, in the core's
/// order, and then out, which takes the core's last slot and is returned.
Tensor& take_pairwise(Request& request, const std::vector<Input>& inputs,
                      const DLTensor* const* tensors, double eps, unsigned flags) {
  request.set_eps(eps);
  CUDAKERN_REQUIRE(tensors, "tensors is NULL");
  DType dtype = request.input(0, inputs[0].name, tensors[0]).dtype;
  if (flags & CUDAKERN_IN_PLACE) request.allow_overwriting();
  for (size_t slot = 1; slot < inputs.size(); ++slot) {
    if (inputs[slot].is_required) {
      request.input(slot, inputs[slot].name, tensors[slot]);
    } else {
      request.optional(slot, inputs[slot].name, tensors[slot]);
    }
  }
  Tensor& out = request.output(request.signature.slots - 1, "out", tensors[inputs.size()]);
  CUDAKERN_REQUIRE(out.dtype == dtype, "out must have " + std::string(inputs[0].name) + "'s dtype");
  request.problem.options.insert({{"residual", bool(flags & CUDAKERN_ADD_RESIDUAL)},
                                  {"frugal", bool(flags & CUDAKERN_IN_PLACE)},
                                  {"tf32", dtype == DType::f32 && flags & CUDAKERN_ALLOW_TF32},
                                  {"bf16", dtype == DType::f32 && flags & CUDAKERN_ALLOW_BF16}});
  return out;
}

}  // namespace

cudakern_status cudakern_plan_trimul(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* const tensors[CUDAKERN_TRIMUL_TENSORS],
                                     double eps, unsigned flags) {
  return plan_op(__func__, plan, described, "trimul", trimul::kTensors, [&](Request& request) {
    check_flags(flags, kUpdateFlags | CUDAKERN_INCOMING | CUDAKERN_HIDDEN_GATE);
    take_pairwise(request,
                  {{"x"},
                   {"mask", kOptional},
                   {"norm_in_weight", kOptional},
                   {"norm_in_bias", kOptional},
                   {"p_in_weight"},
                   {"p_in_bias", kOptional},
                   {"g_in_weight"},
                   {"g_in_bias", kOptional},
                   {"norm_out_weight", kOptional},
                   {"norm_out_bias", kOptional},
                   {"p_out_weight"},
                   {"p_out_bias", kOptional},
                   {"g_out_weight"},
                   {"g_out_bias", kOptional}},
                  tensors, eps, flags);
    request.problem.options.insert({{"incoming", bool(flags & CUDAKERN_INCOMING)},
                                    {"hidden_gate", bool(flags & CUDAKERN_HIDDEN_GATE)}});
  });
}

cudakern_status cudakern_plan_triangle_attention(cudakern_plan** plan,
                                                 const cudakern_gpu* described, const DLTensor* q,
                                                 const DLTensor* k, const DLTensor* v,
                                                 const DLTensor* bias, const DLTensor* mask,
                                                 const DLTensor* kv_lengths, const DLTensor* out,
                                                 double scale, unsigned flags) {
  return plan_op(__func__, plan, described, "attention", 7, [&](Request& request) {
    check_flags(flags, CUDAKERN_ALLOW_TF32);
    CUDAKERN_REQUIRE(std::isfinite(scale),
                     "scale is " + std::to_string(scale) + "; it must be finite");
    request.problem.options = {{"scale", scale}, {"tf32", bool(flags & CUDAKERN_ALLOW_TF32)}};
    const auto &queries = request.input(0, "q", q).shape, &keys = request.input(1, "k", k).shape;
    request.input(2, "v", v);
    Tensor& shared = request.input(3, "bias", bias);
    auto &kept = request.optional(4, "mask", mask),
         &lengths = request.optional(5, "kv_lengths", kv_lengths);
    request.output(6, "out", out);
    CUDAKERN_REQUIRE(queries.size() == 5 && keys.size() == 5,
                     "q and k must be [B, R, heads, Q, D] and [B, R, heads, K, D]");
    broadcast("bias", shared, {queries[0], 1, queries[2], queries[3], keys[3]});
    if (kept) broadcast("mask", *kept, {queries[0], queries[1], 1, 1, keys[3]});
    if (lengths) broadcast("kv_lengths", *lengths, {queries[0], queries[1], 1, 1, 1});
  });
}

cudakern_status cudakern_plan_triangle_self_attention(
    cudakern_plan** plan, const cudakern_gpu* described,
    const DLTensor* const tensors[CUDAKERN_SELF_ATTENTION_TENSORS], double eps, unsigned flags) {
  constexpr size_t kSlots = CUDAKERN_SELF_ATTENTION_TENSORS + 1;  // with no dropout mask
  return plan_op(__func__, plan, described, "self_attention", kSlots, [&](Request& request) {
    check_flags(flags, kUpdateFlags | CUDAKERN_ENDING_NODE | CUDAKERN_TRANSPOSE_BIAS);
    take_pairwise(request,
                  {{"x"},
                   {"mask", kOptional},
                   {"norm_weight", kOptional},
                   {"norm_bias", kOptional},
                   {"q_weight"},
                   {"k_weight"},
                   {"v_weight"},
                   {"bias_weight"},
                   {"gate_weight"},
                   {"gate_bias", kOptional},
                   {"out_weight"},
                   {"out_bias", kOptional}},
                  tensors, eps, flags);
    const auto& q = request.problem.tensors[CUDAKERN_SELF_ATTENTION_Q_WEIGHT]->shape;
    CUDAKERN_REQUIRE(q.size() == 2 && q[0] >= 1 && q[0] <= 1 << 24,
                     "q_weight must be [H, C], with H from 1 to 2^24");
    request.problem.options.insert({{"ending", bool(flags & CUDAKERN_ENDING_NODE)},
                                    {"transpose_bias", bool(flags & CUDAKERN_TRANSPOSE_BIAS)}});
  });
}

cudakern_status cudakern_plan_transition(cudakern_plan** plan, const cudakern_gpu* described,
                                         const DLTensor* const tensors[CUDAKERN_TRANSITION_TENSORS],
                                         double eps, int activation, unsigned flags) {
  constexpr size_t kSlots = CUDAKERN_TRANSITION_TENSORS + 2;  // with no values or dropout mask
  return plan_op(__func__, plan, described, "transition", kSlots, [&](Request& request) {
    check_flags(flags, kUpdateFlags);
    request.set_activation(activation);
    take_pairwise(request,
                  {{"x"},
                   {"norm_weight", kOptional},
                   {"norm_bias", kOptional},
                   {"up_weight"},
                   {"up_bias", kOptional},
                   {"gate_weight", kOptional},
                   {"gate_bias", kOptional},
                   {"down_weight"},
                   {"down_bias", kOptional},
                   {"mask", kOptional}},
                  tensors, eps, flags);
    CUDAKERN_REQUIRE(
        tensors[CUDAKERN_TRANSITION_GATE_WEIGHT] || !tensors[CUDAKERN_TRANSITION_GATE_BIAS],
        "gate_weight is NULL; a gate_bias needs one");
  });
}

cudakern_status cudakern_plan_pair_bias(cudakern_plan** plan, const cudakern_gpu* described,
                                        const DLTensor* z, const DLTensor* norm_weight,
                                        const DLTensor* norm_bias, const DLTensor* weight,
                                        const DLTensor* bias, const DLTensor* out, double eps,
                                        unsigned flags) {
  const DLTensor* tensors[] = {z, norm_weight, norm_bias, weight, bias, out};
  return plan_op(__func__, plan, described, "projection", 6, [&](Request& request) {
    check_flags(flags, kPrecisionFlags);
    Tensor& planes = take_pairwise(request,
                                   {{"z"},
                                    {"norm_weight", kOptional},
                                    {"norm_bias", kOptional},
                                    {"weight"},
                                    {"bias", kOptional}},
                                   tensors, eps, flags);
    CUDAKERN_REQUIRE(planes.rank() >= 3, "out must be [..., heads, I, J]");
    // The core's outputs have their channels last.
    for (auto* modes : {&planes.shape, &planes.strides}) {
      std::rotate(modes->end() - 3, modes->end() - 2, modes->end());
    }
  });
}

cudakern_status cudakern_plan_outer_product_mean(
    cudakern_plan** plan, const cudakern_gpu* described,
    const DLTensor* const tensors[CUDAKERN_OUTER_PRODUCT_TENSORS], double eps,
    const double* count_eps, unsigned flags) {
  constexpr size_t kSlots = CUDAKERN_OUTER_PRODUCT_TENSORS;
  return plan_op(__func__, plan, described, "msa", kSlots, [&](Request& request) {
    check_flags(flags, kPrecisionFlags | CUDAKERN_DIVIDE_LAST);
    take_pairwise(request,
                  {{"m"},
                   {"mask", kOptional},
                   {"norm_weight", kOptional},
                   {"norm_bias", kOptional},
                   {"a_weight"},
                   {"a_bias", kOptional},
                   {"b_weight"},
                   {"b_bias", kOptional},
                   {"out_weight"},
                   {"out_bias", kOptional}},
                  tensors, eps, flags);
    request.problem.options["divide_last"] = bool(flags & CUDAKERN_DIVIDE_LAST);
    if (!count_eps) return;
    CUDAKERN_REQUIRE(
        std::isfinite(*count_eps) && *count_eps >= 0,
        "count_eps is " + std::to_string(*count_eps) + "; it must be finite, and 0 or more");
    request.problem.options["count_eps"] = *count_eps;
  });
}

cudakern_status cudakern_plan_pair_weighted_averaging(
    cudakern_plan** plan, const cudakern_gpu* described,
    const DLTensor* const tensors[CUDAKERN_AVERAGING_TENSORS], double eps, unsigned flags) {
  constexpr size_t kSlots = CUDAKERN_AVERAGING_TENSORS;
  return plan_op(__func__, plan, described, "msa", kSlots, [&](Request& request) {
    check_flags(flags, kPrecisionFlags);
    Tensor& out = take_pairwise(request,
                                {{"m"},
                                 {"z"},
                                 {"mask", kOptional},
                                 {"norm_weight", kOptional},
                                 {"norm_bias", kOptional},
                                 {"pair_norm_weight", kOptional},
                                 {"pair_norm_bias", kOptional},
                                 {"bias_weight"},
                                 {"value_weight"},
                                 {"value_bias", kOptional},
                                 {"gate_weight"},
                                 {"gate_bias", kOptional},
                                 {"out_weight"},
                                 {"out_bias", kOptional}},
                                tensors, eps, flags);
    CUDAKERN_REQUIRE(request.problem.tensors[CUDAKERN_AVERAGING_Z]->dtype == out.dtype,
                     "z must have m's dtype");
    request.problem.options["averages"] = true;
  });
}
