/* arange, add, polynomial_activation and mixup, on a GPU. */
#include "arrays.h"

enum { B = 7, W = 45 };

static cudakern_plan* plan;

static void test_arange(DLDataType dtype, double start, double step) {
  Array* out = output(dtype, RAGGED, SHAPE(1001));
  for (int i = 0; i < out->count; ++i) out->expected[i] = start + i * step;
  EXPECT_OK(cudakern_plan_arange(&plan, NULL, dl(out), start, step));
  check_plan("arange", plan, ARRAYS(out));
}

/* b is one row, for all of a's. */
static void test_add(Array* a, Array* b, Array* out, double alpha) {
  for (int i = 0; i < out->count; ++i) out->expected[i] = a->values[i] + alpha * b->values[i % W];
  EXPECT_OK(cudakern_plan_add(&plan, NULL, dl(a), dl(b), dl(out), alpha));
  check_plan("add", plan, ARRAYS(a, b, out));
}

static void test_polynomial_activation(Array* x, Array* out) {
  double coefficients[] = {2, 0, -3, 0.5};
  for (int i = 0; i < x->count; ++i) {
    double v = x->values[i];
    out->expected[i] = 2 * v * v * v - 3 * v + 0.5;
  }
  EXPECT_OK(cudakern_plan_polynomial_activation(&plan, NULL, dl(x), dl(out), coefficients, 4));
  coefficients[0] = 100; /* the plan has a copy */
  check_plan("polynomial_activation", plan, ARRAYS(x, out));
}

/* `x` is [B, W], or [B] and holds classes. A negative `smoothing` stands for images. */
static void test_mixup(Array* x, Array* lams, double smoothing) {
  Array *permutation = input(I64, RAGGED, 0, SHAPE(B)), *out = output(F32, CONTIGUOUS, SHAPE(B, W));
  for (int i = 0; i < B; ++i) permutation->values[i] = (3 * i + 1) % B;
  for (int i = 0; i < out->count; ++i) {
    int samples[] = {i / W, (int)permutation->values[i / W]};
    double lam = value_or(lams, i / W, 0.25), sum = 0;
    for (int j = 0; j < 2; ++j) {
      double value =
          x->count == B ? x->values[samples[j]] == i % W : x->values[samples[j] * W + i % W];
      sum += (j ? 1 - lam : lam) * value;
    }
    out->expected[i] = smoothing < 0 ? sum : (1 - smoothing) * sum + smoothing / W;
  }
  if (smoothing < 0) {
    EXPECT_OK(cudakern_plan_mixup(&plan, NULL, dl(x), dl(lams), dl(permutation), dl(out), 0.25));
  } else {
    EXPECT_OK(cudakern_plan_mixup_labels(&plan, NULL, dl(x), dl(lams), dl(permutation), dl(out),
                                         0.25, smoothing));
  }
  check_plan("mixup", plan, ARRAYS(x, lams, permutation, out));
}

int main(void) {
  start();
  test_arange(F32, -3, 0.125);
  test_arange(I64, 5e12, -7);

  test_add(input(F16, TRANSPOSED, 1, SHAPE(B, W)), input(I32, CONTIGUOUS, 16, SHAPE(W)),
           output(F32, RAGGED, SHAPE(B, W)), -0.5);
  Array* integers = input(I32, CONTIGUOUS, 64, SHAPE(B, W));
  test_add(integers, input(I32, RAGGED, 16, SHAPE(1, W)), updated(integers), 3);

  Array* x = input(F32, RAGGED, 2, SHAPE(B, W));
  test_polynomial_activation(input(BF16, CONTIGUOUS, 2, SHAPE(B, W)),
                             output(BF16, CONTIGUOUS, SHAPE(B, W)));
  test_polynomial_activation(x, updated(x));

  Array *lams = input(F32, CONTIGUOUS, 0, SHAPE(B)), *classes = input(U8, CONTIGUOUS, 32, SHAPE(B));
  for (int i = 0; i < B; ++i) lams->values[i] = i / 8.;
  test_mixup(input(U8, RAGGED, 256, SHAPE(B, W)), NULL, -1);
  test_mixup(input(F32, CONTIGUOUS, 1, SHAPE(B, W)), lams, -1);
  test_mixup(classes, lams, 0.125);
  test_mixup(input(F32, CONTIGUOUS, 1, SHAPE(B, W)), NULL, 0.125);
  return verdict();
}
