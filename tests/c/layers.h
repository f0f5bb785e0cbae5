/* The layers of the folding ops' references. A layer is a weight, which its bias follows. */
#ifndef LAYERS_H_
#define LAYERS_H_

#include "arrays.h"

#define EPS 0.01

/* That of an op's output, as in arrays.h. */
double tolerance(DLDataType dtype, unsigned flags);

/* With no columns it is a norm. Without `has_options` it has no bias, and a norm has no weight. */
void make_layer(Array** layer, DLDataType dtype, int rows, int columns, int has_options);
/* Mostly ones, in uint8. */
Array* random_mask(int rank, const int64_t* shape);

/* One channel of the layer's result. */
double project(Array* const* layer, int row, const double* values);
void normalise(Array* const* layer, int width, const double* from, double* to);

#endif
