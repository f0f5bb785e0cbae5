// Assigns a matmul problem's tensors to their roles, and checks their dtypes.
#include "matmul/forms.hpp"

#include "core/arguments.hpp"

namespace cudakern::matmul {
namespace {

// In the order of Form.
const std::vector<Role> kInputs[] = {{kA, kB, kBias},
                                     {kA, kB, kBias, kResidual},
                                     {kA, kB, kBias},
                                     {kA, kB, kUp, kBias, kUpBias},
                                     {kA, kB, kScaleA, kScaleB, kBias},
                                     {kA, kB, kOffsets},
                                     {kA, kB, kOffsets}};

/// Splits the last dimension. `whole` keeps the first half, and the second is returned.
TensorView halve(TensorView& whole) {
  require(whole.rank() > 0 && whole.shape.back() % 2 == 0, "a gated b and bias have 2 N columns");
  whole.shape.back() /= 2;
  return whole.after(whole.rank() - 1, whole.shape.back());
}

void check_dtypes(const BoundTensors& bound, bool is_rounded) {
  const auto& views = bound.views;
  DType a = views[kA]->dtype, b = views[kB]->dtype, out = views[kOut]->dtype;
  auto is = [&](Role role, DType dtype) { return !views[role] || views[role]->dtype == dtype; };
  if (bound.form == Form::scaled) {
    auto is_result = [](DType dtype) { return is_float(dtype) && dtype != DType::f64; };
    require(a == DType::i8 ? b == a : is_fp8(a) && is_fp8(b), "scales go with int8 or fp8");
    require(is(kScaleA, DType::f32) && is(kScaleB, DType::f32), "the scales must be float32");
    require(is_result(out) && (!views[kBias] || is_result(views[kBias]->dtype)),
            "a scaled product's bias and out must be bfloat16, float16 or float32");
    return;
  }
  DType in = bound.input_dtype();
  for (Role role : {kA, kB, kUp, kBias, kUpBias, kResidual}) {
    bool may_be_float = is_rounded && role != kResidual;
    require(is(role, in) || (may_be_float && is(role, DType::f32)), "the inputs' dtypes differ");
  }
  require(is(kOffsets, DType::i32), "the offsets must be int32");
  require(is(kAux, out), "aux must have out's dtype");
  require(bound.form == Form::plain || (is_float(in) && out == in),
          "this form takes floats, and gives the same dtype");
  require(is_float(in) || !views[kBias], "a bias goes with floats, or with scales");
}

}  // namespace

TensorView TensorView::after(int dim, int64_t steps) const {
  TensorView rest = *this;
  rest.offset += steps * strides[dim] * dtype_bytes(dtype);
  rest.alignment = alignment_after(alignment, rest.offset - offset);
  return rest;
}

BoundTensors bind_tensors(const Problem& problem) {
  double code = option(problem, "form");
  require(code >= 0 && code < std::size(kInputs), "there is no such form");
  BoundTensors bound{static_cast<Form>(code)};
  bool activates = bound.form >= Form::linear && bound.form <= Form::gated_pair;
  require(activates || !option(problem, "activation"), "this form has no activation");

  std::vector<Role> roles = kInputs[int(code)];
  if (problem.tensors.size() == roles.size() + 2) roles.push_back(kAux);
  roles.push_back(kOut);
  require(problem.tensors.size() == roles.size(), "takes the tensors of its form, and out");
  for (int i = 0; i < int(roles.size()); ++i) {
    Role role = roles[i];
    if (problem.tensors[i]) bound.views[role] = TensorView{*problem.tensors[i], i};
    require(
        bound.views[role] || role == kBias || role == kUpBias || role == kResidual || role == kAux,
        "takes the tensors of its form, and out");
  }
  require(activates || !bound.views[kAux], "this form has no aux output");
  if (bound.form == Form::gated) {
    bound.views[kUp] = halve(*bound.views[kB]);
    if (bound.views[kBias]) bound.views[kUpBias] = halve(*bound.views[kBias]);
  }
  check_dtypes(bound, option(problem, "rounded"));
  return bound;
}

}  // namespace cudakern::matmul
