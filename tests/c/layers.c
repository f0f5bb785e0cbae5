#include "layers.h"

#include <math.h>

double tolerance(DLDataType dtype, unsigned flags) {
  if (dtype.code == kDLBfloat || flags & CUDAKERN_ALLOW_BF16) return 0.04;
  return dtype.bits == 16 || flags & CUDAKERN_ALLOW_TF32 ? 0.01 : 1e-4;
}

void make_layer(Array** layer, DLDataType dtype, int rows, int columns, int has_options) {
  for (int i = 0; has_options && i < 2; ++i) layer[i] = input(F32, CONTIGUOUS, 0.5, SHAPE(rows));
  for (int i = 0; has_options && i < rows; ++i) layer[0]->values[i] += 1;
  if (columns) layer[0] = input(dtype, CONTIGUOUS, 0.25, SHAPE(rows, columns));
}

Array* random_mask(int rank, const int64_t* shape) {
  Array* mask = input(U8, CONTIGUOUS, 16, rank, shape);
  for (int64_t i = 0; i < mask->count; ++i) mask->values[i] = mask->values[i] > 2;
  return mask;
}

double project(Array* const* layer, int row, const double* values) {
  int64_t width = layer[0]->shape[1];
  double sum = value_or(layer[1], row, 0);
  for (int i = 0; i < width; ++i) sum += layer[0]->values[row * width + i] * values[i];
  return sum;
}

void normalise(Array* const* layer, int width, const double* from, double* to) {
  double mean = 0, variance = 0;
  for (int i = 0; i < width; ++i) mean += from[i] / width;
  for (int i = 0; i < width; ++i) variance += pow(from[i] - mean, 2) / width;
  for (int i = 0; i < width; ++i) {
    to[i] = (from[i] - mean) / sqrt(variance + EPS) * value_or(layer[0], i, 1) +
            value_or(layer[1], i, 0);
  }
}
