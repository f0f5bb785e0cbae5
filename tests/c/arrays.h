/* Tensors on the GPU with their values on the host, and the check of a plan against those. */
#ifndef ARRAYS_H_
#define ARRAYS_H_

#include <cuda_runtime_api.h>

#include "expect.h"

#define EXPECT_CUDA(call) EXPECT((call) == cudaSuccess)

typedef enum {
  CONTIGUOUS, /* with NULL strides */
  CHANNELS_LAST,
  TRANSPOSED, /* in its last two dimensions */
  RAGGED      /* a gap after each row, and a byte_offset of one element */
} Layout;

/* Memory around and between the elements has all bits set, which is a NaN in each float type. */
typedef struct {
  DLTensor tensor;
  int64_t shape[6], strides[6], count;
  size_t bytes;
  double* values;   /* before a call, in row-major order; NULL for NaNs */
  double* expected; /* after it; NULL if it must not change */
  double tolerance; /* as a share of the largest expected magnitude */
} Array;

/* Exits with ctest's code for a skipped test if there is no GPU. Gives the stream to use. */
cudaStream_t start(void);

/* Random multiples of scale / 16 under `scale` in magnitude, which each type holds exactly. */
Array* input(DLDataType dtype, Layout layout, double scale, int rank, const int64_t* shape);
Array* output(DLDataType dtype, Layout layout, int rank, const int64_t* shape);
/* Makes an input an output too. */
Array* updated(Array* array);

/* Takes NULL too. */
const DLTensor* dl(const Array* array);
double value_or(const Array* array, int64_t index, double absent);

void upload(const Array* array);
/* Waits for the stream, and compares. */
int is_as_expected(const Array* array);

/* Runs the plan as it is, then with each variant that accepts it, and then tuned. Destroys it. */
void check_plan(const char* name, cudakern_plan* plan, size_t count, Array* const* arrays);
#define ARRAYS(...) COUNT(((Array*[]){__VA_ARGS__})), ((Array*[]){__VA_ARGS__})

double sigmoid(double x);
/* For the identity, ReLU, GELU and SiLU. */
double activated(int activation, double x);

#endif
