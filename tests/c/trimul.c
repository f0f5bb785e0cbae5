/* The triangle multiplicative update, on a GPU. */
#include <stdlib.h>

#include "layers.h"

enum { C = 64, H = 64 };

static void reference(Array* const* t, int n, unsigned flags) {
  const double* x = t[CUDAKERN_TRIMUL_X]->values;
  double (*z)[C] = malloc(n * n * sizeof *z);
  double (*ab)[2 * H] = malloc(n * n * sizeof *ab);
  for (int p = 0; p < n * n; ++p) {
    normalise(t + CUDAKERN_TRIMUL_NORM_IN_WEIGHT, C, x + p * C, z[p]);
    for (int h = 0; h < 2 * H; ++h) {
      ab[p][h] = value_or(t[CUDAKERN_TRIMUL_MASK], p, 1) *
                 sigmoid(project(t + CUDAKERN_TRIMUL_G_IN_WEIGHT, h, z[p])) *
                 project(t + CUDAKERN_TRIMUL_P_IN_WEIGHT, h, z[p]);
    }
  }
  int along = flags & CUDAKERN_INCOMING ? 1 : n, deep = flags & CUDAKERN_INCOMING ? n : 1;
  int is_hidden = flags & CUDAKERN_HIDDEN_GATE;
  for (int p = 0; p < n * n; ++p) {
    double sums[H] = {0};
    for (int k = 0; k < n; ++k) {
      const double *a = ab[p / n * along + k * deep], *b = ab[p % n * along + k * deep] + H;
      for (int h = 0; h < H; ++h) sums[h] += a[h] * b[h];
    }
    normalise(t + CUDAKERN_TRIMUL_NORM_OUT_WEIGHT, H, sums, sums);
    for (int h = 0; is_hidden && h < H; ++h) {
      sums[h] *= sigmoid(project(t + CUDAKERN_TRIMUL_G_OUT_WEIGHT, h, z[p]));
    }
    for (int c = 0; c < C; ++c) {
      double gate = is_hidden ? 1 : sigmoid(project(t + CUDAKERN_TRIMUL_G_OUT_WEIGHT, c, z[p]));
      t[CUDAKERN_TRIMUL_OUT]->expected[p * C + c] =
          gate * project(t + CUDAKERN_TRIMUL_P_OUT_WEIGHT, c, sums) +
          (flags & CUDAKERN_ADD_RESIDUAL ? x[p * C + c] : 0);
    }
  }
  free(z), free(ab);
}

static void test_trimul(DLDataType dtype, int n, Layout layout, int has_options, unsigned flags) {
  Array* t[CUDAKERN_TRIMUL_TENSORS] = {input(dtype, layout, 1, SHAPE(1, n, n, C))};
  const int rows[] = {C, 2 * H, 2 * H, H, C, flags & CUDAKERN_HIDDEN_GATE ? H : C};
  const int columns[] = {0, C, C, 0, H, C};
  for (int i = 0; i < 6; ++i) {
    make_layer(t + CUDAKERN_TRIMUL_NORM_IN_WEIGHT + 2 * i, dtype, rows[i], columns[i], has_options);
  }
  if (has_options) t[CUDAKERN_TRIMUL_MASK] = random_mask(SHAPE(n, n));
  Array* out = flags & CUDAKERN_IN_PLACE ? updated(t[0]) : output(dtype, layout, 4, t[0]->shape);
  t[CUDAKERN_TRIMUL_OUT] = out;
  out->tolerance = dtype.code == kDLBfloat || flags & CUDAKERN_ALLOW_BF16 ? 0.04 : 0.01;
  reference(t, n, flags);

  const DLTensor* tensors[CUDAKERN_TRIMUL_TENSORS];
  for (size_t i = 0; i < COUNT(t); ++i) tensors[i] = dl(t[i]);
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_trimul(&plan, NULL, tensors, EPS, flags));
  check_plan("trimul", plan, COUNT(t), t);
}

int main(void) {
  start();
  test_trimul(BF16, 32, CONTIGUOUS, 1, 0);
  /* Here the variants would use out as scratch, and a little more. */
  test_trimul(F16, 63, CONTIGUOUS, 0, CUDAKERN_INCOMING | CUDAKERN_ADD_RESIDUAL);
  test_trimul(F32, 21, RAGGED, 1, CUDAKERN_HIDDEN_GATE | CUDAKERN_ALLOW_TF32);
  test_trimul(F32, 24, CONTIGUOUS, 0, CUDAKERN_ALLOW_BF16);
  test_trimul(F16, 20, CONTIGUOUS, 1, CUDAKERN_IN_PLACE | CUDAKERN_ADD_RESIDUAL);
  return verdict();
}
