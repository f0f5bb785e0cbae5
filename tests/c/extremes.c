/* Shapes that fit together, at the edges of each integer type. Planning them may be refused, but
 * must not crash, fail inside, or ask for a workspace whose size overflowed. It needs no GPU. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "expect.h"

#define PICK(array) (array)[rand() % COUNT(array)]

static int64_t size(void) {
  static const int64_t small[] = {0, 1, 1, 2, 3, 8, 8, 64, 65, 128};
  static const int64_t large[] = {32767, 65537, 1 << 20, INT_MAX, INT_MAX + 1LL, (1LL << 32) + 8};
  return rand() % 7 ? PICK(small) : PICK(large);
}

static int step(void) {
  static const int steps[] = {1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 9, 32767, 65536, INT_MAX};
  return PICK(steps);
}

static cudakern_status plan_image_op(cudakern_plan** plan, const cudakern_gpu* gpu, DLDataType type,
                                     int op) {
  int64_t n = size(), c = size(), k = size(), in[2], out[2];
  int taps[2], stride[2], padding[2], dilation[2], groups = step();
  for (int i = 0; i < 2; ++i) {
    in[i] = size(), taps[i] = step(), stride[i] = step(), dilation[i] = step();
    padding[i] = op == 2 ? taps[i] / 2 : step() - 1;
    int64_t room = 2 * (int64_t)padding[i] - (taps[i] - 1) * (int64_t)dilation[i] - 1;
    out[i] = op == 1 ? (in[i] - 1) % INT_MAX * stride[i] - room : (in[i] + room) / stride[i] + 1;
    if (!in[i]) out[i] = 0;
  }
  DLTensor *x = TENSOR(type, n, c, in[0], in[1]), *v = TENSOR(F32, c);
  if (op == 2) {
    return cudakern_plan_max_pool2d(plan, gpu, x, TENSOR(type, n, c, out[0], out[1]), taps, stride,
                                    padding, dilation);
  }
  if (op == 3) return cudakern_plan_batch_norm(plan, gpu, x, v, v, v, v, x, x, 0, 1);
  if (op == 4)
    return cudakern_plan_batch_norm_training(plan, gpu, x, v, v, v, v, x, x, v, v, 0, 0, 1);
  c %= INT_MAX, k %= INT_MAX;
  return cudakern_plan_conv(plan, gpu, TENSOR(type, n, c * groups, in[0], in[1]),
                            TENSOR(type, (op ? c : k) * groups, op ? k : c, taps[0], taps[1]), NULL,
                            NULL, TENSOR(type, n, k * groups, out[0], out[1]), stride, padding,
                            dilation, groups, 0, CUDAKERN_ALLOW_TF32 | op * CUDAKERN_TRANSPOSED);
}

enum { OPS = 19 };

static cudakern_status plan_op(cudakern_plan** plan, int op) {
  const cudakern_gpu* gpu = rand() % 3 ? &H100 : &A100;
  DLDataType type = rand() % 3 ? BF16 : F32;
  int64_t m = size(), n = size(), k = size(), g = size();
  DLTensor *a = TENSOR(type, m, k), *out = TENSOR(type, m, n), *scales = TENSOR(F32, m, 1);
  const DLTensor* tensors[CUDAKERN_TRIMUL_TENSORS];
  switch (op) {
    case 5:
      return cudakern_plan_matmul(plan, gpu, a, TENSOR(type, g, k, n), TENSOR(type, g, m, n), 0);
    case 6:
      return cudakern_plan_gated_linear(plan, gpu, a, TENSOR(type, 2 * n, k), NULL, out, 0, 0);
    case 7:
      return cudakern_plan_scaled_mm(plan, gpu, TENSOR(E4M3, m, k), TENSOR(E4M3, k, n), scales,
                                     TENSOR(F32, n), NULL, out, 0);
    case 8:
      return cudakern_plan_grouped_mm(plan, gpu, a, TENSOR(type, g, k, n), TENSOR(I32, g), out);
    case 9:
      return cudakern_plan_quantize_rows(plan, gpu, a, TENSOR(I8, m, k), scales);
    case 10:
      return cudakern_plan_add(plan, gpu, out, scales, out, 1);
    case 11:
      return cudakern_plan_mixup(plan, gpu, out, NULL, TENSOR(I64, m), out, 0.5);
    case 12:
      describe_trimul(tensors, type, n, k);
      return cudakern_plan_trimul(plan, gpu, tensors, 0, rand() % 2 * CUDAKERN_IN_PLACE);
    case 13:
      a = TENSOR(type, 1, g, 2, m, k), out = TENSOR(type, 1, g, 2, n, k);
      return cudakern_plan_triangle_attention(plan, gpu, out, a, a, TENSOR(F32, 1), TENSOR(U8, m),
                                              NULL, out, 1, 0);
    case 14:
      describe_self_attention(tensors, type, n, k, m % INT_MAX * g, g);
      return cudakern_plan_triangle_self_attention(plan, gpu, tensors, 0,
                                                   rand() % 2 * CUDAKERN_IN_PLACE);
    case 15:
      describe_transition(tensors, type, m, k, n);
      return cudakern_plan_transition(plan, gpu, tensors, 0, CUDAKERN_SILU, 0);
    case 16:
      return cudakern_plan_pair_bias(plan, gpu, TENSOR(type, m, n, k), NULL, NULL,
                                     TENSOR(type, g, k), NULL, TENSOR(type, g, m, n), 0, 0);
    case 17:
      describe_outer_product(tensors, type, m, n, k, g);
      return cudakern_plan_outer_product_mean(plan, gpu, tensors, 0, NULL, 0);
    case 18:
      describe_averaging(tensors, type, m, n, k, size() % INT_MAX * g, g);
      return cudakern_plan_pair_weighted_averaging(plan, gpu, tensors, 0, 0);
    default:
      return plan_image_op(plan, gpu, type, op);
  }
}

int main(int count, char** arguments) {
  int rounds = count > 1 ? atoi(arguments[1]) : 300;
  for (int op = 0; op < OPS; ++op) {
    int planned = 0;
    for (int seed = 1; seed <= rounds; ++seed) {
      srand(seed);
      cudakern_plan* plan;
      cudakern_status status = plan_op(&plan, op);
      planned += *cudakern_choice(plan) != 0;
      for (size_t i = 0; status != CUDAKERN_INTERNAL_ERROR && cudakern_candidate_at(plan, i);
           i += 1 + i) {
        status = cudakern_choose(plan, cudakern_candidate_at(plan, i));
        EXPECT(cudakern_workspace_bytes(plan) < (size_t)1 << 60);
      }
      if (!EXPECT(status <= CUDAKERN_UNSUPPORTED)) {
        fprintf(stderr, "op %d, seed %d: %s\n", op, seed, cudakern_last_error());
      }
      cudakern_destroy(plan);
    }
    EXPECT(planned >= rounds / 100);
  }
  return verdict();
}
