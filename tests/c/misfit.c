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

static void test_attention(void) {
  DLTensor *q = TENSOR(BF16, 2, 3, 4, 5, 8), *k = TENSOR(BF16, 2, 3, 4, 7, 8);
  DLTensor *bias = TENSOR(F32, 2, 1, 4, 5, 7), *lengths = TENSOR(I32, 3, 1, 1, 1);
#define ATTEND(...) cudakern_plan_triangle_attention(FOR_H100, __VA_ARGS__)
  PLANS(ATTEND(q, k, k, bias, TENSOR(U8, 7), NULL, q, 0.5, CUDAKERN_ALLOW_TF32));
  PLANS(ATTEND(TENSOR(F32, 2, 3, 4, 5, 8), k, k, TENSOR(F16, 5, 7), NULL, lengths, q, -1, 0));
  DLTensor* none = TENSOR(BF16, 2, 3, 4, 0, 8);
  PLANS(ATTEND(q, none, none, TENSOR(F32, 5, 0), NULL, NULL, q, 1, 0));
  DOES_NOTHING(ATTEND(none, k, k, TENSOR(F32, 7), NULL, NULL, none, 1, 0));
  EXPECT_INVALID(ATTEND(TENSOR(BF16, 5, 8), k, k, bias, NULL, NULL, q, 1, 0), "q and k must be");
  EXPECT_INVALID(ATTEND(q, k, q, bias, NULL, NULL, q, 1, 0), "v bfloat16 [2, 3, 4, 5, 8]");
  EXPECT_INVALID(ATTEND(q, k, k, bias, NULL, NULL, k, 1, 0), "shape is unfit");
  EXPECT_INVALID(ATTEND(q, k, k, NULL, NULL, NULL, q, 1, 0), "bias is NULL");
  EXPECT_INVALID(ATTEND(q, k, k, TENSOR(F32, 2, 3, 4, 5, 7), NULL, NULL, q, 1, 0),
                 "bias must broadcast to [2, 1, 4, 5, 7]");
  EXPECT_INVALID(ATTEND(q, k, k, bias, TENSOR(U8, 5, 7), NULL, q, 1, 0),
                 "mask must broadcast to [2, 3, 1, 1, 7]");
  EXPECT_INVALID(ATTEND(q, k, k, bias, TENSOR(U8, 7), lengths, q, 1, 0), "not both");
  EXPECT_INVALID(ATTEND(q, k, k, bias, NULL, TENSOR(F32, 1), q, 1, 0), "int32 or int64");
  EXPECT_INVALID(ATTEND(q, k, k, bias, NULL, NULL, TENSOR(F32, 2, 3, 4, 5, 8), 1, 0),
                 "out's dtype");
  EXPECT_INVALID(ATTEND(q, k, k, bias, NULL, NULL, q, INFINITY, 0), "scale is inf");
  EXPECT_INVALID(ATTEND(q, k, k, bias, NULL, NULL, q, 1, CUDAKERN_IN_PLACE), "flags is 128");
}

static cudakern_status layer(int place, const DLTensor* tensor, unsigned flags) {
  const DLTensor* tensors[CUDAKERN_SELF_ATTENTION_TENSORS];
  describe_self_attention(tensors, BF16, 16, 8, 24, 3);
  tensors[place] = tensor;
  return cudakern_plan_triangle_self_attention(FOR_H100, tensors, 1e-5, flags);
}

static void test_self_attention(void) {
  unsigned flags = CUDAKERN_ENDING_NODE | CUDAKERN_TRANSPOSE_BIAS | CUDAKERN_IN_PLACE;
  PLANS(layer(CUDAKERN_SELF_ATTENTION_MASK, TENSOR(U8, 16), flags));
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_MASK, NULL, CUDAKERN_INCOMING), "flags is 16");
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_MASK, TENSOR(U8, 15), 0), "does not broadcast");
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_Q_WEIGHT, TENSOR(BF16, 0, 8), flags), "H from 1");
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_V_WEIGHT, NULL, 0), "v_weight is NULL");
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_BIAS_WEIGHT, TENSOR(F32, 5, 8), 0), "[heads, C]");
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_OUT, TENSOR(F32, 16, 16, 8), 0), "x's dtype");
  EXPECT_INVALID(layer(CUDAKERN_SELF_ATTENTION_OUT, TENSOR(BF16, 16, 16, 9), 0), "[..., N, N, C]");
  for (int i = CUDAKERN_SELF_ATTENTION_NORM_WEIGHT; i < CUDAKERN_SELF_ATTENTION_OUT; ++i) {
    EXPECT_INVALID(layer(i, TENSOR(F32, 25), 0), "float32 [25]");
    EXPECT_INVALID(layer(i, TENSOR(F32, 25, 8), 0), "float32 [25, 8]");
  }
  EXPECT_INVALID(cudakern_plan_triangle_self_attention(FOR_H100, NULL, 0, 0), "tensors is NULL");

  const DLTensor* tensors[CUDAKERN_SELF_ATTENTION_TENSORS];
  describe_self_attention(tensors, BF16, 0, 8, 24, 3);
  DOES_NOTHING(cudakern_plan_triangle_self_attention(FOR_H100, tensors, 0, 0));
}

static void test_transition(void) {
  const DLTensor* t[CUDAKERN_TRANSITION_TENSORS];
#define TRANSITION(flags) cudakern_plan_transition(FOR_H100, t, 1e-5, CUDAKERN_SILU, flags)
  describe_transition(t, F32, 0, 8, 32);
  DOES_NOTHING(TRANSITION(0));
  describe_transition(t, F32, 5, 8, 32);
  PLANS(TRANSITION(CUDAKERN_ADD_RESIDUAL | CUDAKERN_IN_PLACE | CUDAKERN_ALLOW_BF16));
  EXPECT_INVALID(TRANSITION(CUDAKERN_ENDING_NODE), "flags is 256");
  EXPECT_INVALID(cudakern_plan_transition(FOR_H100, t, -1, CUDAKERN_SILU, 0), "eps is -1");
  EXPECT_INVALID(cudakern_plan_transition(FOR_H100, t, 0, 9, 0), "activation is 9");
  t[CUDAKERN_TRANSITION_DOWN_WEIGHT] = TENSOR(F32, 3, 32);
  EXPECT_INVALID(TRANSITION(0), "out must have down's channels");
  t[CUDAKERN_TRANSITION_OUT] = TENSOR(F32, 5, 3);
  PLANS(TRANSITION(0));
  EXPECT_INVALID(TRANSITION(CUDAKERN_ADD_RESIDUAL), "with a residual x's");
  t[CUDAKERN_TRANSITION_UP_WEIGHT] = TENSOR(F32, 31, 8);
  EXPECT_INVALID(TRANSITION(0), "hidden widths differ");

  describe_transition(t, F32, 5, 8, 32);
  t[CUDAKERN_TRANSITION_MASK] = TENSOR(U8, 8);
  EXPECT_INVALID(TRANSITION(0), "does not broadcast");
  t[CUDAKERN_TRANSITION_MASK] = TENSOR(U8, 5);
  t[CUDAKERN_TRANSITION_GATE_WEIGHT] = NULL;
  PLANS(TRANSITION(0));
  t[CUDAKERN_TRANSITION_GATE_BIAS] = TENSOR(F32, 32);
  EXPECT_INVALID(TRANSITION(0), "a gate_bias needs one");
}

static cudakern_status pair_bias(const DLTensor* bias, const DLTensor* out, unsigned flags) {
  return cudakern_plan_pair_bias(FOR_H100, TENSOR(F16, 2, 5, 7, 8), TENSOR(F32, 8), NULL,
                                 TENSOR(F32, 3, 8), bias, out, 1e-5, flags);
}

static void test_pair_bias(void) {
  DLTensor* out = TENSOR(F16, 2, 3, 5, 7);
  PLANS(pair_bias(TENSOR(F16, 3), out, 0));
  EXPECT_INVALID(pair_bias(TENSOR(F16, 8), out, 0), "bias float16 [8]");
  EXPECT_INVALID(pair_bias(NULL, TENSOR(F16, 2, 5, 7, 3), 0), "out float16 [2, 5, 7, 3]");
  EXPECT_INVALID(pair_bias(NULL, TENSOR(F16, 2, 4, 5, 7), 0), "its layer's channels");
  EXPECT_INVALID(pair_bias(NULL, TENSOR(F16, 5, 7), 0), "[..., heads, I, J]");
  EXPECT_INVALID(pair_bias(NULL, TENSOR(F32, 2, 3, 5, 7), 0), "z's dtype");
  EXPECT_INVALID(pair_bias(NULL, out, CUDAKERN_ADD_RESIDUAL), "flags is 64");
}

static cudakern_status mean(int place, const DLTensor* tensor, double count_eps, unsigned flags) {
  const DLTensor* tensors[CUDAKERN_OUTER_PRODUCT_TENSORS];
  describe_outer_product(tensors, BF16, 5, 7, 16, 3);
  tensors[place] = tensor;
  return cudakern_plan_outer_product_mean(FOR_H100, tensors, 1e-5, &count_eps, flags);
}

static cudakern_status averaging(int place, const DLTensor* tensor) {
  const DLTensor* tensors[CUDAKERN_AVERAGING_TENSORS];
  describe_averaging(tensors, BF16, 5, 7, 16, 24, 3);
  tensors[place] = tensor;
  return cudakern_plan_pair_weighted_averaging(FOR_H100, tensors, 1e-5, 0);
}

static void test_msa(void) {
  PLANS(mean(CUDAKERN_OUTER_PRODUCT_MASK, TENSOR(U8, 7), 0, CUDAKERN_DIVIDE_LAST));
  EXPECT_INVALID(mean(CUDAKERN_OUTER_PRODUCT_MASK, TENSOR(U8, 7, 7), 0, 0), "does not broadcast");
  EXPECT_INVALID(mean(CUDAKERN_OUTER_PRODUCT_MASK, NULL, -1, 0), "count_eps is -1");
  EXPECT_INVALID(mean(CUDAKERN_OUTER_PRODUCT_MASK, NULL, 0, CUDAKERN_IN_PLACE), "flags is 128");
  EXPECT_INVALID(mean(CUDAKERN_OUTER_PRODUCT_M, TENSOR(BF16, 7, 16), 0, 0), "[..., S, N, C]");
  for (int i = CUDAKERN_OUTER_PRODUCT_NORM_WEIGHT; i < CUDAKERN_OUTER_PRODUCT_TENSORS; ++i) {
    EXPECT_INVALID(mean(i, TENSOR(BF16, 25), 0, 0), "bfloat16 [25]");
    EXPECT_INVALID(mean(i, TENSOR(BF16, 25, 8), 0, 0), "bfloat16 [25, 8]");
  }

  PLANS(averaging(CUDAKERN_AVERAGING_MASK, TENSOR(U8, 7)));
  EXPECT_INVALID(averaging(CUDAKERN_AVERAGING_MASK, TENSOR(U8, 5, 7)), "does not broadcast");
  EXPECT_INVALID(averaging(CUDAKERN_AVERAGING_Z, TENSOR(F32, 7, 7, 8)), "z must have m's dtype");
  for (int i = CUDAKERN_AVERAGING_Z; i < CUDAKERN_AVERAGING_TENSORS; ++i) {
    EXPECT_INVALID(averaging(i, TENSOR(BF16, 25)), "bfloat16 [25]");
    EXPECT_INVALID(averaging(i, TENSOR(BF16, 25, 8)), "bfloat16 [25, 8]");
  }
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
  test_attention();
  test_self_attention();
  test_transition();
  test_pair_bias();
  test_msa();
  return verdict();
}
