/* Each op plans tensors that fit together, and refuses those that do not. It needs no GPU. */
#include <limits.h>
#include <math.h>

#include "expect.h"

static cudakern_plan* plan;
#define FOR_H100 &plan, &H100
#define PLANS(call) (EXPECT_OK(call), EXPECT(*cudakern_choice(plan)), cudakern_destroy(plan))
#define DOES_NOTHING(call) \
  (EXPECT_OK(call), EXPECT(!*cudakern_choice(plan)), cudakern_destroy(plan))

static DLTensor* strided(DLTensor* tensor, int64_t* strides) {
  tensor->strides = strides;
  return tensor;
}

static void test_products(void) {
  DLTensor *a = TENSOR(F16, 4, 8), *b = TENSOR(F16, 8, 6), *out = TENSOR(F16, 4, 6);
  PLANS(cudakern_plan_matmul(FOR_H100, a, b, TENSOR(F32, 4, 6), CUDAKERN_ALLOW_TF32));
  PLANS(cudakern_plan_matmul(FOR_H100, TENSOR(F16, 4, 0), TENSOR(F16, 0, 6), out, 0));
  DOES_NOTHING(cudakern_plan_matmul(FOR_H100, a, TENSOR(F16, 8, 0), TENSOR(F16, 4, 0), 0));
  EXPECT_INVALID(cudakern_plan_matmul(FOR_H100, a, a, out, 0),
                 "differ in K (given a float16 [4, 8]; b float16 [4, 8]; out float16 [4, 6])");
  EXPECT_INVALID(cudakern_plan_matmul(FOR_H100, a, b, TENSOR(F16, 4, 0), 0), "wrong shape");
  EXPECT_INVALID(cudakern_plan_matmul(FOR_H100, a, TENSOR(F32, 8, 6), out, 0), "dtypes differ");
  EXPECT_INVALID(cudakern_plan_matmul(FOR_H100, a, b, out, CUDAKERN_TRANSPOSED), "flags is 8");
  EXPECT_STATUS(cudakern_plan_matmul(FOR_H100, a, b, TENSOR(I8, 4, 6), 0), CUDAKERN_UNSUPPORTED,
                "does not take float16 to int8");

  DLTensor *weight = TENSOR(F16, 6, 8), *bias = TENSOR(F16, 6), *half = TENSOR(F16, 4, 3);
  PLANS(cudakern_plan_linear(FOR_H100, a, weight, bias, out, out, CUDAKERN_GELU, 0));
  EXPECT_INVALID(cudakern_plan_linear(FOR_H100, a, bias, NULL, NULL, out, 0, 0), "2 dimensions");
  EXPECT_INVALID(cudakern_plan_linear(FOR_H100, a, weight, TENSOR(F16, 5), NULL, out, 0, 0),
                 "bias must broadcast to [4, 6]");
  DLTensor *column = TENSOR(F16, 4, 1), *row = TENSOR(F16, 1, 6);
  PLANS(cudakern_plan_linear(FOR_H100, a, weight, described(F16, 0, INT64S(0)), column, out, 0, 0));
  PLANS(cudakern_plan_linear(FOR_H100, a, weight, row, bias, out, 0, 0));
  PLANS(cudakern_plan_linear(FOR_H100, a, weight, column, NULL, out, CUDAKERN_GELU, 0));
  PLANS(cudakern_plan_gated_linear(FOR_H100, a, weight, TENSOR(F16, 1), half, 0, 0));
  EXPECT_INVALID(cudakern_plan_linear(FOR_H100, a, weight, column, out, out, 0, 0), "each row");
  EXPECT_INVALID(cudakern_plan_gated_linear(FOR_H100, a, weight, column, half, 0, 0), "each row");
  EXPECT_INVALID(cudakern_plan_linear(FOR_H100, a, weight, NULL, a, out, 0, 0),
                 "residual must broadcast to [4, 6]");
  EXPECT_INVALID(cudakern_plan_linear(FOR_H100, a, weight, NULL, NULL, out, 9, 0),
                 "activation is 9");
  EXPECT_INVALID(cudakern_plan_linear(FOR_H100, a, weight, NULL, NULL,
                                      strided(TENSOR(F16, 4, 6), INT64S(1, 4)), 0, 0),
                 "stride 1 in its last dimension");
  PLANS(cudakern_plan_gated_linear(FOR_H100, a, weight, bias, half, CUDAKERN_SILU, 0));
  EXPECT_INVALID(cudakern_plan_gated_linear(FOR_H100, a, weight, bias, out, 0, 0), "wrong shape");
  EXPECT_INVALID(cudakern_plan_gated_linear(FOR_H100, a, TENSOR(F16, 7, 8), NULL, half, 0, 0),
                 "2 N");

  DLTensor *left = TENSOR(I8, 4, 8), *right = TENSOR(I8, 8, 6), *rows = TENSOR(F32, 4, 1);
  PLANS(cudakern_plan_scaled_mm(FOR_H100, left, right, rows, TENSOR(F32, 1), bias, out, 0));
  EXPECT_INVALID(cudakern_plan_scaled_mm(FOR_H100, left, right, rows, rows, NULL, out, 0),
                 "scale_b must have one element, or be [1, 6] or [6]");
  EXPECT_INVALID(cudakern_plan_scaled_mm(FOR_H100, TENSOR(I8, 8), right, rows, rows, NULL, out, 0),
                 "[M, K] and [K, N]");
  PLANS(cudakern_plan_quantize_rows(FOR_H100, a, left, rows));
  EXPECT_INVALID(cudakern_plan_quantize_rows(FOR_H100, a, right, rows), "must fit x");

  DLTensor* experts = TENSOR(F16, 3, 8, 6);
  PLANS(cudakern_plan_grouped_mm(FOR_H100, a, experts, TENSOR(I32, 3), out));
  EXPECT_INVALID(cudakern_plan_grouped_mm(FOR_H100, a, experts, TENSOR(I32, 2), out), "one offset");
  EXPECT_INVALID(cudakern_plan_grouped_mm(FOR_H100, a, experts, TENSOR(I64, 3), out), "int32");
}

static cudakern_status conv(const DLTensor* out, const int* stride, const int* padding,
                            const int* dilation, int groups, unsigned flags) {
  return cudakern_plan_conv(FOR_H100, TENSOR(F16, 2, 8, 9, 12), TENSOR(F16, 8, 8, 3, 3), NULL, NULL,
                            out, stride, padding, dilation, groups, 0, flags);
}

static void test_conv(void) {
  DLTensor* out = TENSOR(F16, 2, 8, 7, 10);
  unsigned transposed = CUDAKERN_TRANSPOSED;
  PLANS(conv(out, NULL, NULL, NULL, 1, 0));
  PLANS(conv(TENSOR(F16, 2, 8, 5, 8), INTS(2, 1), INTS(1, 0), INTS(1, 2), 1, 0));
  PLANS(conv(TENSOR(F16, 2, 8, 17, 24), INTS(2, 2), INTS(1, 1), NULL, 1, transposed));
  EXPECT_INVALID(conv(TENSOR(F16, 2, 8, 17, 25), INTS(2, 2), INTS(1, 1), NULL, 1, transposed),
                 "out must have size 23 to 24 in dimension 3");
  DOES_NOTHING(conv(TENSOR(F16, 2, 8, 11, 0), NULL, INTS(0, 7), NULL, 1, transposed));
  EXPECT_INVALID(conv(TENSOR(F16, 2, 8, 11, 0), NULL, INTS(0, 8), NULL, 1, transposed),
                 "crops more");
  EXPECT_INVALID(conv(TENSOR(F16, 2, 8, 7, 11), NULL, NULL, NULL, 1, 0), "size 10 in dimension 3");
  EXPECT_INVALID(conv(TENSOR(F16, 2, 8, 0, 10), NULL, NULL, NULL, 1, 0), "size 7 in dimension 2");
  EXPECT_INVALID(conv(TENSOR(F16, 2, 9, 7, 10), NULL, NULL, NULL, 1, 0), "do not fit");
  EXPECT_INVALID(conv(TENSOR(F16, 2, 8, 70), NULL, NULL, NULL, 1, 0), "as many dimensions");
  EXPECT_INVALID(conv(out, INTS(1, 0), NULL, NULL, 1, 0), "stride is [1, 0]");
  EXPECT_INVALID(conv(out, NULL, INTS(-1, 0), NULL, 1, 0), "padding is [-1, 0]");
  EXPECT_INVALID(conv(out, NULL, NULL, INTS(INT_MAX, 1), 1, 0), "too small for the window");
  EXPECT_INVALID(conv(out, NULL, NULL, NULL, 0, 0), "groups is 0");
  EXPECT_INVALID(conv(out, NULL, NULL, NULL, 2, 0), "do not fit");
  out->byte_offset = 2;
  EXPECT_INVALID(conv(out, NULL, NULL, NULL, 1, 0), "aligned to 16 bytes");
  EXPECT_INVALID(
      conv(strided(TENSOR(F16, 2, 8, 7, 10), INT64S(1120, 140, 20, 1)), NULL, NULL, NULL, 1, 0),
      "contiguous or channels-last");
}

static void test_batch_norm(void) {
  DLTensor *x = TENSOR(F16, 2, 8, 5), *v = TENSOR(F32, 8), *one = TENSOR(F16, 1, 8);
  PLANS(cudakern_plan_batch_norm(FOR_H100, x, v, v, v, NULL, x, x, 1e-5, CUDAKERN_RELU));
  EXPECT_INVALID(cudakern_plan_batch_norm(FOR_H100, x, v, NULL, v, v, NULL, x, 0, 0), "is NULL");
  EXPECT_INVALID(cudakern_plan_batch_norm(FOR_H100, x, v, TENSOR(F32, 7), v, v, NULL, x, 0, 0),
                 "one value a channel");
  EXPECT_INVALID(cudakern_plan_batch_norm(FOR_H100, x, v, v, TENSOR(I32, 8), v, NULL, x, 0, 0),
                 "weight must have x's dtype");
  EXPECT_INVALID(cudakern_plan_batch_norm(FOR_H100, x, v, v, v, v, NULL, one, 0, 0), "and shape");
  EXPECT_INVALID(cudakern_plan_batch_norm(FOR_H100, x, v, v, v, v, NULL, x, NAN, 0), "eps is");

#define TRAIN(x, mean, running) \
  cudakern_plan_batch_norm_training(FOR_H100, x, mean, v, v, v, NULL, x, running, v, 0.1, 1e-5, 0)
  PLANS(TRAIN(x, v, v));
  EXPECT_INVALID(TRAIN(one, v, v), "more than 1 value a channel");
  EXPECT_INVALID(TRAIN(x, TENSOR(F16, 8), v), "mean and variance must be float32");
  EXPECT_INVALID(TRAIN(x, v, NULL), "or neither");
  EXPECT_INVALID(TRAIN(x, v, strided(TENSOR(F32, 8), INT64S(0))), "may share memory");
}

static cudakern_status pool(int64_t height, const int* size, const int* padding) {
  return cudakern_plan_max_pool2d(FOR_H100, TENSOR(F16, 2, 8, 9, 12), TENSOR(F16, 2, 8, height, 6),
                                  size, NULL, padding, NULL);
}

static void test_max_pool(void) {
  PLANS(pool(4, INTS(2, 2), NULL));
  PLANS(pool(5, INTS(2, 2), NULL));
  EXPECT_INVALID(pool(6, INTS(2, 2), NULL), "size 4 to 5 in dimension 2");
  EXPECT_INVALID(pool(6, INTS(2, 2), INTS(1, 0)), "size 5 in dimension 2");
  EXPECT_INVALID(pool(6, INTS(2, 2), INTS(2, 0)), "at most half of kernel_size");
  EXPECT_INVALID(pool(4, NULL, NULL), "kernel_size is NULL");
  EXPECT_INVALID(pool(4, INTS(0, 2), NULL), "kernel_size is [0, 2]");
  DLTensor* x = TENSOR(F16, 2, 8, 9, 12);
  const int* most = INTS(INT_MAX, INT_MAX);
  PLANS(cudakern_plan_max_pool2d(FOR_H100, x, x, INTS(1, 1), NULL, NULL, most));
  PLANS(cudakern_plan_max_pool2d(FOR_H100, x, TENSOR(F16, 2, 8, 1, 1), most, NULL, NULL, NULL));
}

static cudakern_status trimul(int place, const DLTensor* tensor, unsigned flags) {
  const DLTensor* tensors[CUDAKERN_TRIMUL_TENSORS];
  describe_trimul(tensors, BF16, 16, 8);
  tensors[place] = tensor;
  return cudakern_plan_trimul(FOR_H100, tensors, 1e-5, flags);
}

static void test_trimul(void) {
  PLANS(trimul(CUDAKERN_TRIMUL_MASK, TENSOR(U8, 16), CUDAKERN_INCOMING | CUDAKERN_ADD_RESIDUAL));
  EXPECT_INVALID(trimul(CUDAKERN_TRIMUL_MASK, TENSOR(U8, 15), 0), "does not broadcast");
  EXPECT_INVALID(trimul(CUDAKERN_TRIMUL_G_OUT_WEIGHT, NULL, 0), "g_out_weight is NULL");
  EXPECT_INVALID(trimul(CUDAKERN_TRIMUL_P_IN_BIAS, TENSOR(F32, 8), 0), "p_in_bias float32 [8]");
  EXPECT_INVALID(trimul(CUDAKERN_TRIMUL_OUT, TENSOR(F32, 16, 16, 8), 0), "x's dtype");
  EXPECT_INVALID(trimul(CUDAKERN_TRIMUL_OUT, TENSOR(BF16, 16, 15, 8), 0), "[..., N, N, C]");
  EXPECT_INVALID(cudakern_plan_trimul(FOR_H100, NULL, 0, 0), "tensors is NULL");

  const DLTensor* tensors[CUDAKERN_TRIMUL_TENSORS];
  describe_trimul(tensors, BF16, 0, 8);
  DOES_NOTHING(cudakern_plan_trimul(FOR_H100, tensors, 0, 0));
}

static void test_pointwise(void) {
  DLTensor *x = TENSOR(F16, 4, 6), *order = TENSOR(I64, 4), *row = TENSOR(I32, 6);
  const double terms[63] = {1};
  PLANS(cudakern_plan_arange(FOR_H100, order, -2, 3));
  EXPECT_INVALID(cudakern_plan_arange(FOR_H100, order, 0, 0.5), "step is 0.5");
  EXPECT_INVALID(cudakern_plan_arange(FOR_H100, order, 1e30, 1), "at most 2^53");
  EXPECT_INVALID(cudakern_plan_arange(FOR_H100, x, 0, 1), "1 dimension");
  PLANS(cudakern_plan_add(FOR_H100, x, row, x, 0.5));
  EXPECT_INVALID(cudakern_plan_add(FOR_H100, x, order, x, 1), "does not broadcast");
  EXPECT_INVALID(cudakern_plan_add(FOR_H100, row, row, row, NAN), "alpha is");
  EXPECT_STATUS(cudakern_plan_add(FOR_H100, TENSOR(F32, 6), row, row, 1), CUDAKERN_UNSUPPORTED,
                "no kernel for this operation on these inputs");
  PLANS(cudakern_plan_polynomial_activation(FOR_H100, x, x, terms, 62));
  EXPECT_INVALID(cudakern_plan_polynomial_activation(FOR_H100, x, x, terms, 63), "count is 63");
  EXPECT_INVALID(cudakern_plan_polynomial_activation(FOR_H100, x, x, terms, 0), "count is 0");
  EXPECT_INVALID(cudakern_plan_polynomial_activation(FOR_H100, x, x, NULL, 1), "is NULL");
  EXPECT_INVALID(cudakern_plan_polynomial_activation(FOR_H100, row, x, terms, 1), "x's shape");
  PLANS(cudakern_plan_mixup(FOR_H100, x, TENSOR(F32, 4), order, x, 0));
  EXPECT_INVALID(cudakern_plan_mixup(FOR_H100, x, NULL, row, x, 0), "an integer for each sample");
  EXPECT_INVALID(cudakern_plan_mixup(FOR_H100, x, TENSOR(F32, 3), order, x, 0), "for each sample");
  PLANS(cudakern_plan_mixup_labels(FOR_H100, order, NULL, order, TENSOR(F32, 4, 6), 0.5, 0.1));
  EXPECT_INVALID(cudakern_plan_mixup_labels(FOR_H100, row, NULL, order, x, 0, 0), "for each row");
  EXPECT_INVALID(cudakern_plan_mixup_labels(FOR_H100, x, NULL, order, x, 0, 2), "smoothing is 2");
}

int main(void) {
  test_pointwise();
  test_products();
  test_conv();
  test_batch_norm();
  test_max_pool();
  test_trimul();
  return verdict();
}
