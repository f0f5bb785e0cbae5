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

/// Leaves the first half of the last dimension in `whole`, and gives the second.
Part halve(Part& whole) {
  require(whole.rank() > 0 && whole.shape.back() % 2 == 0, "a gated b and bias have 2 N columns");
  whole.shape.back() /= 2;
  return whole.after(whole.rank() - 1, whole.shape.back());
}

void check_dtypes(const Cast& cast) {
  const auto& parts = cast.parts;
  DType a = parts[kA]->dtype, b = parts[kB]->dtype, out = parts[kOut]->dtype;
  auto is = [&](Role role, DType dtype) { return !parts[role] || parts[role]->dtype == dtype; };
  if (cast.form == Form::scaled) {
    auto is_result = [](DType dtype) { return is_float(dtype) && dtype != DType::f64; };
    require(a == DType::i8 ? b == a : is_fp8(a) && is_fp8(b), "scales go with int8 or fp8");
    require(is(kScaleA, DType::f32) && is(kScaleB, DType::f32), "the scales must be float32");
    require(is_result(out) && (!parts[kBias] || is_result(parts[kBias]->dtype)),
            "a scaled product's bias and out must be bfloat16, float16 or float32");
    return;
  }
  for (Role role : {kB, kUp, kBias, kUpBias, kResidual}) {
    require(is(role, a), "the inputs' dtypes differ");
  }
  require(is(kOffsets, DType::i32), "the offsets must be int32");
  require(is(kKept, out), "kept must have out's dtype");
  require(cast.form == Form::plain || (is_float(a) && out == a),
          "this form takes floats, and gives the same dtype");
  require(is_float(a) || !parts[kBias], "a bias goes with floats, or with scales");
}

}  // namespace

Part Part::after(int dim, int64_t steps) const {
  Part rest = *this;
  rest.offset += steps * strides[dim] * dtype_bytes(dtype);
  rest.alignment = alignment_after(alignment, rest.offset - offset);
  return rest;
}

Cast cast(const Problem& problem) {
  double code = option(problem, "form");
  require(code >= 0 && code < std::size(kInputs), "there is no such form");
  Cast cast{static_cast<Form>(code)};
  bool activates = cast.form >= Form::linear && cast.form <= Form::gated_pair;
  require(activates || !option(problem, "activation"), "this form has no activation");

  std::vector<Role> roles = kInputs[int(code)];
  if (problem.tensors.size() == roles.size() + 2) roles.push_back(kKept);
  roles.push_back(kOut);
  require(problem.tensors.size() == roles.size(), "takes the tensors of its form, and out");
  for (int i = 0; i < int(roles.size()); ++i) {
    Role role = roles[i];
    if (problem.tensors[i]) cast.parts[role] = Part{*problem.tensors[i], i};
    require(
        cast.parts[role] || role == kBias || role == kUpBias || role == kResidual || role == kKept,
        "takes the tensors of its form, and out");
  }
  require(activates || !cast.parts[kKept], "this form keeps nothing");
  if (cast.form == Form::gated) {
    cast.parts[kUp] = halve(*cast.parts[kB]);
    if (cast.parts[kBias]) cast.parts[kUpBias] = halve(*cast.parts[kBias]);
  }
  check_dtypes(cast);
  return cast;
}

}  // namespace cudakern::matmul
