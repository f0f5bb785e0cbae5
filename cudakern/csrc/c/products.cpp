// Plans the matrix products, and the quantisation that feeds them.
#include <algorithm>

#include "c/request.hpp"
#include "matmul/forms.hpp"

using namespace cudakern;
using namespace cudakern::c;
using matmul::Form;

namespace {

void set_form(Request& request, Form form, unsigned flags, unsigned accepted) {
  check_flags(flags, accepted);
  request.problem.options.insert({{"form", double(form)},
                                  {"tf32", bool(flags & CUDAKERN_ALLOW_TF32)},
                                  {"fast", bool(flags & CUDAKERN_FAST_ACCUMULATION)}});
}

/// The core takes b, which is the weight transposed.
void take_weight(Request& request, const DLTensor* given) {
  Tensor& weight = request.input(1, "weight", given);
  CUDAKERN_REQUIRE(weight.rank() == 2, "weight must have 2 dimensions");
  std::swap(weight.shape[0], weight.shape[1]);
  std::swap(weight.strides[0], weight.strides[1]);
}

/// Only cudakern_plan_matmul() takes an output with arbitrary strides.
void take_rows(Request& request, int slot, const DLTensor* given) {
  const Tensor& out = request.output(slot, "out", given);
  CUDAKERN_REQUIRE(!out.rank() || out.strides.back() <= 1 || !out.span_bytes(),
                   "out must have stride 1 in its last dimension");
}

/// Makes a vector of a bias that is the same in each row of the product, and says whether it is.
bool as_bias_vector(Tensor& bias, std::vector<int64_t> product) {
  if (product.size() < 2) product.insert(product.begin(), 1);
  bool is_one_row =
      bias.rank() < 2 ||
      std::all_of(bias.shape.begin(), bias.shape.end() - 1, [](int64_t size) { return size == 1; });
  broadcast("bias", bias, product);
  if (is_one_row) bias.shape = {product.back()}, bias.strides = {bias.strides.back()};
  return is_one_row;
}

/// The shape of x weight^T.
std::vector<int64_t> product_shape(const Request& request) {
  std::vector<int64_t> shape = request.problem.tensors[0]->shape;
  CUDAKERN_REQUIRE(!shape.empty(), "x must be [..., K]");
  shape.back() = request.problem.tensors[1]->shape[1];
  return shape;
}

/// Makes a vector of a scale: of one element, or with `length` of them along `dim` of a matrix.
void as_vector(const char* name, Tensor& scale, int dim, int64_t length) {
  std::vector<int64_t> matrix{1, 1};
  matrix[dim] = length;
  bool is_single = std::count(scale.shape.begin(), scale.shape.end(), 1) == scale.rank();
  CUDAKERN_REQUIRE(
      is_single || scale.shape == matrix || scale.shape == std::vector{length},
      name + (" must have one element, or be " + to_text(matrix)) + " or " + to_text({length}));
  scale.strides = {is_single ? 0 : scale.strides[scale.rank() == 2 ? dim : 0]};
  scale.shape = {length};
}

}  // namespace

cudakern_status cudakern_plan_matmul(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* a, const DLTensor* b, const DLTensor* out,
                                     unsigned flags) {
  return plan_op(__func__, plan, described, "matmul", 4, [&](Request& request) {
    set_form(request, Form::plain, flags, CUDAKERN_ALLOW_TF32);
    request.input(0, "a", a);
    request.input(1, "b", b);
    request.output(3, "out", out);
  });
}

cudakern_status cudakern_plan_linear(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* x, const DLTensor* weight,
                                     const DLTensor* bias, const DLTensor* residual,
                                     const DLTensor* out, int activation, unsigned flags) {
  return plan_op(__func__, plan, described, "matmul", 5, [&](Request& request) {
    set_form(request, Form::linear, flags, CUDAKERN_ALLOW_TF32);
    request.set_activation(activation);
    request.input(0, "x", x);
    take_weight(request, weight);
    auto &vector = request.optional(2, "bias", bias),
         &matrix = request.optional(3, "residual", residual);
    take_rows(request, 4, out);
    if (matrix) broadcast("residual", *matrix, product_shape(request));
    if (vector && !as_bias_vector(*vector, product_shape(request))) {
      CUDAKERN_REQUIRE(!matrix, "with a residual, bias must be the same in each row");
      auto& operands = request.signature.operands;  // it takes the residual's place
      std::swap(vector, matrix), std::swap(operands[2].slot, operands[3].slot);
    }
  });
}

cudakern_status cudakern_plan_gated_linear(cudakern_plan** plan, const cudakern_gpu* described,
                                           const DLTensor* x, const DLTensor* weight,
                                           const DLTensor* bias, const DLTensor* out,
                                           int activation, unsigned flags) {
  return plan_op(__func__, plan, described, "matmul", 4, [&](Request& request) {
    set_form(request, Form::gated, flags, CUDAKERN_ALLOW_TF32);
    request.set_activation(activation);
    request.input(0, "x", x);
    take_weight(request, weight);
    auto& vector = request.optional(2, "bias", bias);
    take_rows(request, 3, out);
    CUDAKERN_REQUIRE(!vector || as_bias_vector(*vector, product_shape(request)),
                     "bias must be the same in each row");
  });
}

cudakern_status cudakern_plan_scaled_mm(cudakern_plan** plan, const cudakern_gpu* described,
                                        const DLTensor* a, const DLTensor* b,
                                        const DLTensor* scale_a, const DLTensor* scale_b,
                                        const DLTensor* bias, const DLTensor* out, unsigned flags) {
  return plan_op(__func__, plan, described, "matmul", 6, [&](Request& request) {
    set_form(request, Form::scaled, flags, CUDAKERN_FAST_ACCUMULATION);
    const Tensor &left = request.input(0, "a", a), &right = request.input(1, "b", b);
    CUDAKERN_REQUIRE(left.rank() == 2 && right.rank() == 2, "a and b must be [M, K] and [K, N]");
    as_vector("scale_a", request.input(2, "scale_a", scale_a), 0, left.shape[0]);
    as_vector("scale_b", request.input(3, "scale_b", scale_b), 1, right.shape[1]);
    request.optional(4, "bias", bias);
    take_rows(request, 5, out);
  });
}

cudakern_status cudakern_plan_grouped_mm(cudakern_plan** plan, const cudakern_gpu* described,
                                         const DLTensor* a, const DLTensor* b,
                                         const DLTensor* offsets, const DLTensor* out) {
  return plan_op(__func__, plan, described, "matmul", 4, [&](Request& request) {
    set_form(request, Form::grouped, 0, 0);
    request.input(0, "a", a);
    request.input(1, "b", b);
    request.input(2, "offsets", offsets);
    take_rows(request, 3, out);
  });
}

cudakern_status cudakern_plan_quantize_rows(cudakern_plan** plan, const cudakern_gpu* described,
                                            const DLTensor* x, const DLTensor* values,
                                            const DLTensor* scales) {
  return plan_op(__func__, plan, described, "quantize", 3, [&](Request& request) {
    request.input(0, "x", x);
    request.output(1, "values", values);
    request.output(2, "scales", scales);
  });
}
