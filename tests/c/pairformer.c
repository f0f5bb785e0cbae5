/* Triangle attention, its layer, the transition and the pair bias, on a GPU. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "layers.h"

enum { C = 64, HEADS = 2, D = 32, H = HEADS * D, HIDDEN = 160, MOST_KEYS = 80 };

static double dot(const double* a, const double* b) {
  double sum = 0;
  for (int i = 0; i < D; ++i) sum += a[i] * b[i];
  return sum;
}

/* out [D] = softmax(logits [keys]) v [keys, D]. */
static void attend(int keys, const double* logits, const double* v, double* out) {
  double peak = -INFINITY, total = 0;
  for (int k = 0; k < keys; ++k) peak = fmax(peak, logits[k]);
  for (int k = 0; k < keys; ++k) total += exp(logits[k] - peak);
  for (int i = 0; i < D; ++i) out[i] = 0;
  for (int k = 0; k < keys; ++k) {
    double weight = exp(logits[k] - peak) / total;
    for (int i = 0; i < D; ++i) out[i] += weight * v[k * D + i];
  }
}

typedef enum { UNMASKED, MASK, LENGTHS } Masking;

/* Two items share the bias. The first row has no key: by the mask, or by its length. */
static void test_attention(DLDataType from, DLDataType to, Layout layout, Masking masking,
                           unsigned flags) {
  enum { B = 2, R = 3, Q = 37, K = 70 };
  const double scale = 0.5;
  Array *q = input(from, layout, 1, SHAPE(B, R, HEADS, Q, D)),
        *k = input(from, layout, 1, SHAPE(B, R, HEADS, K, D)),
        *v = input(from, layout, 1, SHAPE(B, R, HEADS, K, D)),
        *bias = input(F32, layout, 2, SHAPE(HEADS, Q, K)),
        *mask = masking == MASK ? random_mask(SHAPE(B, R, 1, 1, K)) : NULL,
        *lengths = masking == LENGTHS ? input(I32, CONTIGUOUS, 16, SHAPE(B, R, 1, 1, 1)) : NULL,
        *out = output(to, CONTIGUOUS, 5, q->shape);
  for (int key = 0; mask && key < K; ++key) mask->values[key] = 0;
  for (int row = 0; lengths && row < B * R; ++row) lengths->values[row] = 14 * row;
  for (int i = 0; i < B * R * HEADS * Q; ++i) {
    int row = i / (HEADS * Q), first = i / Q * K * D, length = (int)value_or(lengths, row, K);
    double logits[K];
    for (int key = 0; key < K; ++key) {
      logits[key] = scale * dot(q->values + i * D, k->values + first + key * D) +
                    bias->values[i % (HEADS * Q) * K + key];
      if (!value_or(mask, row * K + key, 1)) logits[key] = -1e9;
    }
    attend(length, logits, v->values + first, out->expected + i * D);
  }
  out->tolerance = tolerance(to, flags);
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_triangle_attention(&plan, NULL, dl(q), dl(k), dl(v), dl(bias), dl(mask),
                                             dl(lengths), dl(out), scale, flags));
  check_plan("triangle_attention", plan, ARRAYS(q, k, v, bias, mask, lengths, out));
}

static void self_attention_reference(Array* const* t, int n, unsigned flags) {
  const double* x = t[CUDAKERN_SELF_ATTENTION_X]->values;
  struct {
    double z[C], projected[4][H]; /* q, k, v and the bias */
  }* pairs = malloc(n * n * sizeof *pairs);
  for (int p = 0; p < n * n; ++p) {
    normalise(t + CUDAKERN_SELF_ATTENTION_NORM_WEIGHT, C, x + p * C, pairs[p].z);
    for (int i = 0; i < 4; ++i) {
      Array* layer[] = {t[CUDAKERN_SELF_ATTENTION_Q_WEIGHT + i], NULL};
      for (int h = 0; h < layer[0]->shape[0]; ++h) {
        pairs[p].projected[i][h] = project(layer, h, pairs[p].z);
      }
    }
  }
  int row = flags & CUDAKERN_ENDING_NODE ? 1 : n, column = flags & CUDAKERN_ENDING_NODE ? n : 1;
  for (int query = 0; query < n * n; ++query) {
    int i = query / n, j = query % n, p = i * row + j * column;
    double o[H], logits[MOST_KEYS], v[MOST_KEYS * D];
    for (int head = 0; head < HEADS; ++head) {
      for (int k = 0; k < n; ++k) {
        int key = i * row + k * column;
        int third = flags & CUDAKERN_TRANSPOSE_BIAS ? k * row + j * column : j * row + k * column;
        logits[k] =
            dot(pairs[p].projected[0] + head * D, pairs[key].projected[1] + head * D) / sqrt(D) +
            pairs[third].projected[3][head];
        if (!value_or(t[CUDAKERN_SELF_ATTENTION_MASK], key, 1)) logits[k] = -1e9;
        for (int d = 0; d < D; ++d) v[k * D + d] = pairs[key].projected[2][head * D + d];
      }
      attend(n, logits, v, o + head * D);
    }
    for (int h = 0; h < H; ++h) {
      o[h] *= sigmoid(project(t + CUDAKERN_SELF_ATTENTION_GATE_WEIGHT, h, pairs[p].z));
    }
    for (int c = 0; c < C; ++c) {
      t[CUDAKERN_SELF_ATTENTION_OUT]->expected[p * C + c] =
          project(t + CUDAKERN_SELF_ATTENTION_OUT_WEIGHT, c, o) +
          (flags & CUDAKERN_ADD_RESIDUAL ? x[p * C + c] : 0);
    }
  }
  free(pairs);
}

static void test_self_attention(DLDataType dtype, int n, Layout layout, int has_options,
                                unsigned flags, int bands) {
  Array* t[CUDAKERN_SELF_ATTENTION_TENSORS] = {input(dtype, layout, 1, SHAPE(1, n, n, C))};
  if (has_options) t[CUDAKERN_SELF_ATTENTION_MASK] = random_mask(SHAPE(n, n));
  make_layer(t + CUDAKERN_SELF_ATTENTION_NORM_WEIGHT, dtype, C, 0, has_options);
  for (int i = 0; i < 4; ++i) {
    make_layer(t + CUDAKERN_SELF_ATTENTION_Q_WEIGHT + i, dtype, i < 3 ? H : HEADS, C, 0);
  }
  make_layer(t + CUDAKERN_SELF_ATTENTION_GATE_WEIGHT, dtype, H, C, has_options);
  make_layer(t + CUDAKERN_SELF_ATTENTION_OUT_WEIGHT, dtype, C, H, has_options);
  Array* out = flags & CUDAKERN_IN_PLACE ? updated(t[0]) : output(dtype, layout, 4, t[0]->shape);
  t[CUDAKERN_SELF_ATTENTION_OUT] = out;
  out->tolerance = tolerance(dtype, flags);
  self_attention_reference(t, n, flags);

  const DLTensor* tensors[COUNT(t)];
  for (size_t i = 0; i < COUNT(t); ++i) tensors[i] = dl(t[i]);
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_triangle_self_attention(&plan, NULL, tensors, EPS, flags));
  char choice[64];
  snprintf(choice, sizeof choice, "self_attention_composed bands=%d", bands);
  EXPECT_OK(cudakern_choose(plan, choice));
  check_plan("triangle_self_attention", plan, COUNT(t), t);
}

static void test_transition(DLDataType dtype, Layout layout, int width, int has_options,
                            int activation, unsigned flags) {
  Array* t[CUDAKERN_TRANSITION_TENSORS] = {input(dtype, layout, 1, SHAPE(3, 67, C))};
  Array **up = t + CUDAKERN_TRANSITION_UP_WEIGHT, **gate = t + CUDAKERN_TRANSITION_GATE_WEIGHT;
  make_layer(t + CUDAKERN_TRANSITION_NORM_WEIGHT, dtype, C, 0, has_options);
  make_layer(up, dtype, HIDDEN, C, has_options);
  if (activation == CUDAKERN_SILU) make_layer(gate, dtype, HIDDEN, C, has_options);
  make_layer(t + CUDAKERN_TRANSITION_DOWN_WEIGHT, dtype, width, HIDDEN, has_options);
  if (has_options) t[CUDAKERN_TRANSITION_MASK] = random_mask(SHAPE(67));
  Array* out =
      flags & CUDAKERN_IN_PLACE ? updated(t[0]) : output(dtype, layout, SHAPE(3, 67, width));
  t[CUDAKERN_TRANSITION_OUT] = out;
  out->tolerance = tolerance(dtype, flags);
  for (int p = 0; p < t[0]->count / C; ++p) {
    const double* x = t[0]->values + p * C;
    double z[C], hidden[HIDDEN];
    normalise(t + CUDAKERN_TRANSITION_NORM_WEIGHT, C, x, z);
    for (int h = 0; h < HIDDEN; ++h) {
      hidden[h] = *gate ? activated(activation, project(gate, h, z)) * project(up, h, z)
                        : activated(activation, project(up, h, z));
    }
    for (int c = 0; c < width; ++c) {
      out->expected[p * width + c] = value_or(t[CUDAKERN_TRANSITION_MASK], p % 67, 1) *
                                         project(t + CUDAKERN_TRANSITION_DOWN_WEIGHT, c, hidden) +
                                     (flags & CUDAKERN_ADD_RESIDUAL ? x[c] : 0);
    }
  }

  const DLTensor* tensors[COUNT(t)];
  for (size_t i = 0; i < COUNT(t); ++i) tensors[i] = dl(t[i]);
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_transition(&plan, NULL, tensors, EPS, activation, flags));
  check_plan("transition", plan, COUNT(t), t);
}

static void test_pair_bias(DLDataType dtype, Layout layout, int has_options, unsigned flags) {
  enum { B = 2, ROWS = 9, COLUMNS = 21, PLANE = ROWS * COLUMNS, PLANES = 5 };
  Array *z = input(dtype, layout, 1, SHAPE(B, ROWS, COLUMNS, C)), *norm[2] = {0}, *layer[2] = {0};
  Array* out = output(dtype, layout, SHAPE(B, PLANES, ROWS, COLUMNS));
  make_layer(norm, dtype, C, 0, has_options);
  make_layer(layer, dtype, PLANES, C, has_options);
  out->tolerance = tolerance(dtype, flags);
  for (int p = 0; p < B * PLANE; ++p) {
    double normal[C];
    normalise(norm, C, z->values + p * C, normal);
    for (int h = 0; h < PLANES; ++h) {
      out->expected[(p / PLANE * PLANES + h) * PLANE + p % PLANE] = project(layer, h, normal);
    }
  }
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_pair_bias(&plan, NULL, dl(z), dl(norm[0]), dl(norm[1]), dl(layer[0]),
                                    dl(layer[1]), dl(out), EPS, flags));
  check_plan("pair_bias", plan, ARRAYS(z, norm[0], norm[1], layer[0], layer[1], out));
}

int main(void) {
  const unsigned update = CUDAKERN_IN_PLACE | CUDAKERN_ADD_RESIDUAL;
  start();
  test_attention(BF16, BF16, CONTIGUOUS, MASK, 0);
  test_attention(F32, F16, CONTIGUOUS, LENGTHS, 0);
  test_attention(F32, F32, RAGGED, UNMASKED, CUDAKERN_ALLOW_TF32);
  test_attention(F32, F32, TRANSPOSED, MASK, 0);

  test_self_attention(BF16, 33, CONTIGUOUS, 1, 0, 0);
  test_self_attention(BF16, 67, CONTIGUOUS, 0, CUDAKERN_ENDING_NODE | update, 3);
  test_self_attention(F32, 21, RAGGED, 1, CUDAKERN_ENDING_NODE | CUDAKERN_TRANSPOSE_BIAS, 0);
  test_self_attention(F32, 24, CONTIGUOUS, 1, CUDAKERN_ALLOW_TF32 | CUDAKERN_TRANSPOSE_BIAS, 2);
  test_self_attention(F32, 20, CONTIGUOUS, 0, CUDAKERN_ALLOW_BF16 | CUDAKERN_ADD_RESIDUAL, 0);

  test_transition(BF16, CONTIGUOUS, C, 1, CUDAKERN_SILU, update);
  test_transition(F16, CONTIGUOUS, 24, 0, CUDAKERN_RELU, 0);
  test_transition(F32, RAGGED, C, 1, CUDAKERN_GELU, CUDAKERN_ADD_RESIDUAL);
  test_transition(F32, CONTIGUOUS, C, 1, CUDAKERN_SILU, CUDAKERN_ALLOW_TF32);
  test_transition(F32, CONTIGUOUS, C, 0, CUDAKERN_SILU, CUDAKERN_ALLOW_BF16);

  test_pair_bias(BF16, CONTIGUOUS, 1, 0);
  test_pair_bias(F32, RAGGED, 1, 0);
  test_pair_bias(F32, CONTIGUOUS, 0, CUDAKERN_ALLOW_BF16);
  return verdict();
}
