/* The outer product mean and pair-weighted averaging, on a GPU. */
#include <math.h>

#include "layers.h"

enum { S = 11, N = 13, C = 32, CZ = 24, A = 4, B = 6, HEADS = 3, D = 8, H = HEADS * D };

static void check_in_bands(const char* name, cudakern_plan* plan, size_t count, Array* const* t) {
  EXPECT_OK(cudakern_choose(plan, "msa_composed bands=3"));
  check_plan(name, plan, count, t);
}

static void test_outer_product(DLDataType dtype, Layout layout, int has_options, unsigned flags) {
  const double count_eps = 0.5;
  Array* t[CUDAKERN_OUTER_PRODUCT_TENSORS] = {input(dtype, layout, 1, SHAPE(S, N, C))};
  Array** last = t + CUDAKERN_OUTER_PRODUCT_OUT_WEIGHT;
  if (has_options) t[CUDAKERN_OUTER_PRODUCT_MASK] = random_mask(SHAPE(S, N));
  make_layer(t + CUDAKERN_OUTER_PRODUCT_NORM_WEIGHT, dtype, C, 0, has_options);
  make_layer(t + CUDAKERN_OUTER_PRODUCT_A_WEIGHT, dtype, A, C, has_options);
  make_layer(t + CUDAKERN_OUTER_PRODUCT_B_WEIGHT, dtype, B, C, has_options);
  make_layer(last, dtype, CZ, A * B, has_options);
  Array* out = t[CUDAKERN_OUTER_PRODUCT_OUT] = output(dtype, layout, SHAPE(N, N, CZ));
  out->tolerance = tolerance(dtype, flags);

  static double normal[S * N][C];
  for (int i = 0; i < S * N; ++i) {
    normalise(t + CUDAKERN_OUTER_PRODUCT_NORM_WEIGHT, C, t[0]->values + i * C, normal[i]);
  }
  for (int pair = 0; pair < N * N; ++pair) {
    double outer[A * B] = {0}, count = 0;
    for (int i = pair / N, j = pair % N; i < S * N; i += N, j += N) {
      const Array* mask = t[CUDAKERN_OUTER_PRODUCT_MASK];
      double both = value_or(mask, i, 1) * value_or(mask, j, 1);
      for (int k = 0; k < A * B; ++k) {
        outer[k] += both * project(t + CUDAKERN_OUTER_PRODUCT_A_WEIGHT, k / B, normal[i]) *
                    project(t + CUDAKERN_OUTER_PRODUCT_B_WEIGHT, k % B, normal[j]);
      }
      count += both;
    }
    count = has_options ? count + count_eps : fmax(count, 1);
    for (int c = 0; c < CZ; ++c) {
      double undivided = flags & CUDAKERN_DIVIDE_LAST ? 0 : value_or(last[1], c, 0);
      out->expected[pair * CZ + c] = (project(last, c, outer) - undivided) / count + undivided;
    }
  }

  const DLTensor* tensors[COUNT(t)];
  for (size_t i = 0; i < COUNT(t); ++i) tensors[i] = dl(t[i]);
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_outer_product_mean(&plan, NULL, tensors, EPS,
                                             has_options ? &count_eps : NULL, flags));
  check_in_bands("outer_product_mean", plan, COUNT(t), t);
}

static void test_averaging(DLDataType dtype, Layout layout, int has_options, unsigned flags) {
  Array* t[CUDAKERN_AVERAGING_TENSORS] = {input(dtype, layout, 1, SHAPE(S, N, C)),
                                          input(dtype, layout, 1, SHAPE(N, N, CZ))};
  Array* bias[2] = {0};
  if (has_options) t[CUDAKERN_AVERAGING_MASK] = random_mask(SHAPE(N, N));
  make_layer(t + CUDAKERN_AVERAGING_NORM_WEIGHT, dtype, C, 0, has_options);
  make_layer(t + CUDAKERN_AVERAGING_PAIR_NORM_WEIGHT, dtype, CZ, 0, has_options);
  make_layer(bias, dtype, HEADS, CZ, 0);
  t[CUDAKERN_AVERAGING_BIAS_WEIGHT] = bias[0];
  make_layer(t + CUDAKERN_AVERAGING_VALUE_WEIGHT, dtype, H, C, has_options);
  make_layer(t + CUDAKERN_AVERAGING_GATE_WEIGHT, dtype, H, C, has_options);
  make_layer(t + CUDAKERN_AVERAGING_OUT_WEIGHT, dtype, C, H, has_options);
  Array* out = t[CUDAKERN_AVERAGING_OUT] = output(dtype, layout, SHAPE(S, N, C));
  out->tolerance = tolerance(dtype, flags);

  static double normal[S * N][C], pairs[N * N][CZ];
  for (int i = 0; i < S * N; ++i) {
    normalise(t + CUDAKERN_AVERAGING_NORM_WEIGHT, C, t[0]->values + i * C, normal[i]);
  }
  for (int i = 0; i < N * N; ++i) {
    normalise(t + CUDAKERN_AVERAGING_PAIR_NORM_WEIGHT, CZ, t[1]->values + i * CZ, pairs[i]);
  }
  for (int cell = 0; cell < S * N; ++cell) {
    double gated[H];
    for (int h = 0; h < H; ++h) {
      double sum = 0, total = 0;
      for (int j = 0; j < N; ++j) {
        int pair = cell % N * N + j;
        double weight =
            value_or(t[CUDAKERN_AVERAGING_MASK], pair, 1) * exp(project(bias, h / D, pairs[pair]));
        sum += weight * project(t + CUDAKERN_AVERAGING_VALUE_WEIGHT, h, normal[cell / N * N + j]);
        total += weight;
      }
      gated[h] =
          sum / total * sigmoid(project(t + CUDAKERN_AVERAGING_GATE_WEIGHT, h, normal[cell]));
    }
    for (int c = 0; c < C; ++c) {
      out->expected[cell * C + c] = project(t + CUDAKERN_AVERAGING_OUT_WEIGHT, c, gated);
    }
  }

  const DLTensor* tensors[COUNT(t)];
  for (size_t i = 0; i < COUNT(t); ++i) tensors[i] = dl(t[i]);
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_pair_weighted_averaging(&plan, NULL, tensors, EPS, flags));
  check_in_bands("pair_weighted_averaging", plan, COUNT(t), t);
}

int main(void) {
  start();
  test_outer_product(BF16, CONTIGUOUS, 1, 0);
  test_outer_product(F32, RAGGED, 1, CUDAKERN_DIVIDE_LAST);
  test_outer_product(F32, TRANSPOSED, 0, CUDAKERN_ALLOW_BF16);

  test_averaging(BF16, CONTIGUOUS, 1, 0);
  test_averaging(F32, RAGGED, 1, CUDAKERN_ALLOW_TF32);
  test_averaging(F32, CONTIGUOUS, 0, CUDAKERN_ALLOW_BF16);
  return verdict();
}
