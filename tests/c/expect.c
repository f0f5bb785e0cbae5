#include "expect.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const DLDataType F16 = {kDLFloat, 16, 1}, BF16 = {kDLBfloat, 16, 1}, F32 = {kDLFloat, 32, 1},
                 F64 = {kDLFloat, 64, 1}, E4M3 = {10, 8, 1}, I8 = {kDLInt, 8, 1},
                 I32 = {kDLInt, 32, 1}, I64 = {kDLInt, 64, 1}, U8 = {kDLUInt, 8, 1};

const cudakern_gpu H100 = {90, 132, 227 << 10, 50 << 20, 3352000000000},
                   A100 = {80, 108, 163 << 10, 40 << 20, 2039000000000};

static int failures;

int expect(int holds, const char* what, const char* file, int line) {
  if (!holds) fprintf(stderr, "%s:%d: expected %s\n", file, line, what), ++failures;
  return holds;
}

int expect_status(cudakern_status found, cudakern_status status, const char* words,
                  const char* file, int line) {
  const char* message = found == CUDAKERN_OK ? "" : cudakern_last_error();
  if (found == status && strstr(message, words)) return 1;
  fprintf(stderr, "%s:%d: expected status %d with \"%s\", and got %d with \"%s\"\n", file, line,
          (int)status, words, (int)found, message);
  ++failures;
  return 0;
}

int verdict(void) { return failures ? EXIT_FAILURE : EXIT_SUCCESS; }

DLTensor* described(DLDataType dtype, int rank, const int64_t* shape) {
  static struct {
    DLTensor tensor;
    int64_t shape[8];
  } pool[1024];
  static uintptr_t used;
  used %= COUNT(pool);
  memset(&pool[used], 0, sizeof *pool);
  DLTensor* tensor = &pool[used].tensor;
  tensor->shape = memcpy(pool[used].shape, shape, rank * sizeof *shape);
  tensor->ndim = rank;
  tensor->dtype = dtype;
  tensor->device.device_type = kDLCUDA;
  tensor->data = (void*)(++used << 36);
  return tensor;
}

void describe_trimul(const DLTensor** tensors, DLDataType dtype, int64_t n, int64_t c) {
  for (int i = 0; i < CUDAKERN_TRIMUL_TENSORS; ++i) tensors[i] = NULL;
  tensors[CUDAKERN_TRIMUL_X] = TENSOR(dtype, n, n, c);
  tensors[CUDAKERN_TRIMUL_P_IN_WEIGHT] = TENSOR(dtype, 2 * c, c);
  tensors[CUDAKERN_TRIMUL_G_IN_WEIGHT] = TENSOR(dtype, 2 * c, c);
  tensors[CUDAKERN_TRIMUL_P_OUT_WEIGHT] = TENSOR(dtype, c, c);
  tensors[CUDAKERN_TRIMUL_G_OUT_WEIGHT] = TENSOR(dtype, c, c);
  tensors[CUDAKERN_TRIMUL_OUT] = TENSOR(dtype, n, n, c);
}

void describe_self_attention(const DLTensor** tensors, DLDataType dtype, int64_t n, int64_t c,
                             int64_t h, int64_t heads) {
  for (int i = 0; i < CUDAKERN_SELF_ATTENTION_TENSORS; ++i) tensors[i] = NULL;
  tensors[CUDAKERN_SELF_ATTENTION_X] = TENSOR(dtype, n, n, c);
  for (int i = 0; i < 3; ++i) tensors[CUDAKERN_SELF_ATTENTION_Q_WEIGHT + i] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_SELF_ATTENTION_BIAS_WEIGHT] = TENSOR(dtype, heads, c);
  tensors[CUDAKERN_SELF_ATTENTION_GATE_WEIGHT] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_SELF_ATTENTION_OUT_WEIGHT] = TENSOR(dtype, c, h);
  tensors[CUDAKERN_SELF_ATTENTION_OUT] = TENSOR(dtype, n, n, c);
}

void describe_transition(const DLTensor** tensors, DLDataType dtype, int64_t rows, int64_t c,
                         int64_t h) {
  for (int i = 0; i < CUDAKERN_TRANSITION_TENSORS; ++i) tensors[i] = NULL;
  tensors[CUDAKERN_TRANSITION_X] = TENSOR(dtype, rows, c);
  tensors[CUDAKERN_TRANSITION_UP_WEIGHT] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_TRANSITION_GATE_WEIGHT] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_TRANSITION_DOWN_WEIGHT] = TENSOR(dtype, c, h);
  tensors[CUDAKERN_TRANSITION_OUT] = TENSOR(dtype, rows, c);
}

void describe_outer_product(const DLTensor** tensors, DLDataType dtype, int64_t s, int64_t n,
                            int64_t c, int64_t h) {
  for (int i = 0; i < CUDAKERN_OUTER_PRODUCT_TENSORS; ++i) tensors[i] = NULL;
  tensors[CUDAKERN_OUTER_PRODUCT_M] = TENSOR(dtype, s, n, c);
  tensors[CUDAKERN_OUTER_PRODUCT_A_WEIGHT] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_OUTER_PRODUCT_B_WEIGHT] = TENSOR(dtype, 2, c);
  tensors[CUDAKERN_OUTER_PRODUCT_OUT_WEIGHT] = TENSOR(dtype, 8, 2 * h);
  tensors[CUDAKERN_OUTER_PRODUCT_OUT] = TENSOR(dtype, n, n, 8);
}

void describe_averaging(const DLTensor** tensors, DLDataType dtype, int64_t s, int64_t n, int64_t c,
                        int64_t h, int64_t heads) {
  for (int i = 0; i < CUDAKERN_AVERAGING_TENSORS; ++i) tensors[i] = NULL;
  tensors[CUDAKERN_AVERAGING_M] = TENSOR(dtype, s, n, c);
  tensors[CUDAKERN_AVERAGING_Z] = TENSOR(dtype, n, n, 8);
  tensors[CUDAKERN_AVERAGING_BIAS_WEIGHT] = TENSOR(dtype, heads, 8);
  tensors[CUDAKERN_AVERAGING_VALUE_WEIGHT] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_AVERAGING_GATE_WEIGHT] = TENSOR(dtype, h, c);
  tensors[CUDAKERN_AVERAGING_OUT_WEIGHT] = TENSOR(dtype, c, h);
  tensors[CUDAKERN_AVERAGING_OUT] = TENSOR(dtype, s, n, c);
}
