#include "arrays.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GUARD = 1 << 16, SKIPPED = 77, MOST_TENSORS = 16 };

static cudaStream_t stream;

cudaStream_t start(void) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || !count) puts("needs a CUDA GPU"), exit(SKIPPED);
  /* It does not wait for the default stream, so a launch on that one would show. */
  EXPECT_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static int is_integer(DLDataType dtype) { return dtype.code == kDLInt || dtype.code == kDLUInt; }

static int mantissa_bits(DLDataType dtype) {
  if (dtype.code == kDLBfloat) return 7;
  return dtype.bits == 8 ? 3 : dtype.bits == 16 ? 10 : dtype.bits == 32 ? 23 : 52;
}

/* For a value that is 0 or normal. What the type cannot hold is cut off. */
static uint64_t encode(DLDataType dtype, double value) {
  if (is_integer(dtype) || value == 0) return (uint64_t)(int64_t)value;
  int mantissa = mantissa_bits(dtype), bias = (1 << (dtype.bits - mantissa - 2)) - 1, exponent;
  uint64_t fraction = (uint64_t)ldexp(2 * frexp(fabs(value), &exponent) - 1, mantissa);
  return (uint64_t)(value < 0) << (dtype.bits - 1) | (uint64_t)(exponent - 1 + bias) << mantissa |
         fraction;
}

static double decode(DLDataType dtype, uint64_t bits) {
  uint64_t sign = (uint64_t)1 << (dtype.bits - 1), magnitude = bits & (sign - 1);
  if (dtype.code == kDLUInt) return (double)bits;
  if (dtype.code == kDLInt) return (double)(int64_t)((bits ^ sign) - sign);
  if (magnitude == sign - 1) return NAN;
  int mantissa = mantissa_bits(dtype), bias = (1 << (dtype.bits - mantissa - 2)) - 1;
  int exponent = (int)(magnitude >> mantissa);
  double fraction = ldexp((double)(magnitude & (((uint64_t)1 << mantissa) - 1)), -mantissa);
  double value = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
  return bits & sign ? -value : value;
}

static Array* allocate(DLDataType dtype, Layout layout, int rank, const int64_t* shape) {
  Array* array = calloc(1, sizeof *array);
  int order[6]; /* innermost first */
  for (int i = 0; i < rank; ++i) {
    order[i] = rank - 1 - i;
    if (layout == TRANSPOSED && i < 2) order[i] = rank - 2 + i;
    if (layout == CHANNELS_LAST) order[i] = i == 0 ? 1 : i == rank - 1 ? 0 : rank - i;
  }
  int64_t span = 1;
  array->count = 1;
  for (int i = 0; i < rank; ++i) {
    array->strides[order[i]] = span;
    span *= shape[order[i]] + (layout == RAGGED && i == 0);
    array->count *= array->shape[i] = shape[i];
  }
  DLTensor* tensor = &array->tensor;
  tensor->device.device_type = kDLCUDA;
  tensor->dtype = dtype, tensor->ndim = rank, tensor->shape = array->shape;
  tensor->strides = layout == CONTIGUOUS ? NULL : array->strides;
  tensor->byte_offset = GUARD + (layout == RAGGED) * dtype.bits / 8;
  array->bytes = 2 * GUARD + span * dtype.bits / 8;
  EXPECT_CUDA(cudaMalloc(&tensor->data, array->bytes));
  return array;
}

Array* input(DLDataType dtype, Layout layout, double scale, int rank, const int64_t* shape) {
  Array* array = allocate(dtype, layout, rank, shape);
  array->values = malloc((array->count + 1) * sizeof(double));
  for (int64_t i = 0; i < array->count; ++i) {
    int sixteenths = rand() % 31 - 15;
    array->values[i] = (dtype.code == kDLUInt ? abs(sixteenths) : sixteenths) * scale / 16;
  }
  return array;
}

Array* updated(Array* array) {
  DLDataType dtype = array->tensor.dtype;
  array->expected = calloc(array->count + 1, sizeof(double));
  array->tolerance =
      is_integer(dtype) ? 0 : ldexp(dtype.bits > 16 ? 100 : 2, -mantissa_bits(dtype));
  return array;
}

Array* output(DLDataType dtype, Layout layout, int rank, const int64_t* shape) {
  return updated(allocate(dtype, layout, rank, shape));
}

const DLTensor* dl(const Array* array) { return array ? &array->tensor : NULL; }

double value_or(const Array* array, int64_t index, double absent) {
  return array ? array->values[index] : absent;
}

static size_t byte_of(const Array* array, int64_t index) {
  int64_t offset = 0;
  for (int dim = array->tensor.ndim - 1; dim >= 0; index /= array->shape[dim--]) {
    offset += index % array->shape[dim] * array->strides[dim];
  }
  return array->tensor.byte_offset + offset * array->tensor.dtype.bits / 8;
}

void upload(const Array* array) {
  char* bytes = memset(malloc(array->bytes), 0xff, array->bytes);
  for (int64_t i = 0; array->values && i < array->count; ++i) {
    uint64_t bits = encode(array->tensor.dtype, array->values[i]);
    memcpy(bytes + byte_of(array, i), &bits, array->tensor.dtype.bits / 8);
  }
  EXPECT_CUDA(cudaMemcpyAsync(array->tensor.data, bytes, array->bytes, cudaMemcpyDefault, stream));
  EXPECT_CUDA(cudaStreamSynchronize(stream));
  free(bytes);
}

/* With no `wanted`, the elements must still have all bits set. */
static int holds(const Array* array, const double* wanted, double tolerance) {
  unsigned char* bytes = malloc(array->bytes);
  EXPECT_CUDA(cudaMemcpyAsync(bytes, array->tensor.data, array->bytes, cudaMemcpyDefault, stream));
  EXPECT_CUDA(cudaStreamSynchronize(stream));
  double largest = 0;
  for (int64_t i = 0; wanted && i < array->count; ++i) largest = fmax(largest, fabs(wanted[i]));
  int is_right = 1, size = array->tensor.dtype.bits / 8;
  for (int64_t i = 0; wanted && is_right && i < array->count; ++i) {
    uint64_t bits = 0;
    memcpy(&bits, bytes + byte_of(array, i), size);
    memset(bytes + byte_of(array, i), 0xff, size);
    double found = decode(array->tensor.dtype, bits);
    is_right = fabs(found - wanted[i]) <= tolerance * largest;
    if (!is_right) fprintf(stderr, "element %ld is %g, not %g\n", (long)i, found, wanted[i]);
  }
  for (size_t i = 0; is_right && i < array->bytes; ++i) {
    if (!(is_right = bytes[i] == 0xff)) fprintf(stderr, "byte %zu is not the tensor's\n", i);
  }
  free(bytes);
  return is_right && EXPECT(largest > 0 || !array->count || !tolerance);
}

int is_as_expected(const Array* array) {
  return array->expected ? holds(array, array->expected, array->tolerance)
                         : holds(array, array->values, 0);
}

static void check_run(const char* name, const cudakern_plan* plan, size_t count,
                      Array* const* arrays, const DLTensor** tensors) {
  size_t bytes = cudakern_workspace_bytes(plan);
  void* workspace = NULL;
  if (bytes) {
    EXPECT_CUDA(cudaMalloc(&workspace, bytes));
    EXPECT_CUDA(cudaMemsetAsync(workspace, 0xff, bytes, stream));
  }
  for (size_t i = 0; i < count; ++i) {
    if (arrays[i]) upload(arrays[i]);
  }
  int is_right = EXPECT_OK(cudakern_run(plan, tensors, count, workspace, bytes, stream));
  for (size_t i = 0; is_right && i < count; ++i) {
    if (arrays[i]) is_right = EXPECT(is_as_expected(arrays[i]));
  }
  fprintf(stderr, "%s %s: %s\n", is_right ? "ok" : "FAILED", name, cudakern_choice(plan));
  EXPECT_CUDA(cudaFree(workspace));
}

void check_plan(const char* name, cudakern_plan* plan, size_t count, Array* const* arrays) {
  if (!plan) return;
  const DLTensor* tensors[MOST_TENSORS];
  for (size_t i = 0; i < count; ++i) tensors[i] = dl(arrays[i]);
  check_run(name, plan, count, arrays, tensors);

  const cudakern_variant* variant;
  for (size_t i = 0; cudakern_candidate_at(plan, 1) && (variant = cudakern_variant_at(i)); ++i) {
    cudakern_status status = cudakern_choose(plan, variant->name);
    if (status == CUDAKERN_UNSUPPORTED) continue;
    if (EXPECT_OK(status)) check_run(name, plan, count, arrays, tensors);
  }

  for (size_t i = 0; i < count; ++i) {
    if (arrays[i]) upload(arrays[i]);
  }
  EXPECT_OK(cudakern_tune(plan, tensors, count, 0.1, stream));
  for (size_t i = 0; i < count; ++i) {
    if (arrays[i]) EXPECT(holds(arrays[i], arrays[i]->values, 0));
  }
  check_run(name, plan, count, arrays, tensors);
  cudakern_destroy(plan);
}

double sigmoid(double x) { return 1 / (1 + exp(-x)); }

double activated(int activation, double x) {
  if (activation == CUDAKERN_RELU) return fmax(x, 0);
  if (activation == CUDAKERN_GELU) return x * erfc(-x / sqrt(2)) / 2;
  return activation == CUDAKERN_SILU ? x * sigmoid(x) : x;
}
