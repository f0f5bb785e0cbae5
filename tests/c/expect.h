/* Assertions, and tensors that are only described. */
#ifndef EXPECT_H_
#define EXPECT_H_

#include <cudakern.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define EXPECT(condition) expect(condition, #condition, __FILE__, __LINE__)
/* `words` are a part of the message. */
#define EXPECT_STATUS(call, status, words) expect_status(call, status, words, __FILE__, __LINE__)
#define EXPECT_OK(call) EXPECT_STATUS(call, CUDAKERN_OK, "")
#define EXPECT_INVALID(call, words) EXPECT_STATUS(call, CUDAKERN_INVALID_ARGUMENT, words)

/* Each reports and counts a failure, and gives whether all was well. */
int expect(int holds, const char* what, const char* file, int line);
int expect_status(cudakern_status found, cudakern_status status, const char* words,
                  const char* file, int line);

/* What main() returns. */
int verdict(void);

extern const DLDataType F16, BF16, F32, F64, E4M3, I8, I32, I64, U8;
extern const cudakern_gpu H100, A100;

/* A shape's rank and sizes, as two arguments. */
#define SHAPE(...) (int)COUNT(INT64S(__VA_ARGS__)), INT64S(__VA_ARGS__)
#define INT64S(...) ((int64_t[]){__VA_ARGS__})
#define INTS(...) ((int[]){__VA_ARGS__})

/* A contiguous tensor on GPU 0, at an address that nothing may read. It and its address are its
 * own for the next 1,023 calls. */
DLTensor* described(DLDataType dtype, int rank, const int64_t* shape);
#define TENSOR(dtype, ...) described(dtype, SHAPE(__VA_ARGS__))

/* Fills in trimul's x, projections and out, for one item. */
void describe_trimul(const DLTensor** tensors, DLDataType dtype, int64_t n, int64_t c);
/* The same for triangle_self_attention. */
void describe_self_attention(const DLTensor** tensors, DLDataType dtype, int64_t n, int64_t c,
                             int64_t h, int64_t heads);
/* The same for a gated transition of x [rows, c]. */
void describe_transition(const DLTensor** tensors, DLDataType dtype, int64_t rows, int64_t c,
                         int64_t h);
/* The same for the MSA module's ops on m [s, n, c], with a pair tensor of 8 channels. */
void describe_outer_product(const DLTensor** tensors, DLDataType dtype, int64_t s, int64_t n,
                            int64_t c, int64_t h);
void describe_averaging(const DLTensor** tensors, DLDataType dtype, int64_t s, int64_t n, int64_t c,
                        int64_t h, int64_t heads);

#endif
