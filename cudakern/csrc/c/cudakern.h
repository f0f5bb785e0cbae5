/* libcudakern: cudakern's kernels for C and C++. The manual is docs/c-library.md.
 *
 * Each op has a function that makes a plan from tensors' descriptions. The plan then runs on any
 * tensors with the same dtypes, shapes and strides, passed in the order in which that function took
 * them, NULLs included. A tensor marked `?` may be NULL.
 *
 * No function throws, aborts or prints. One that fails leaves a message for cudakern_last_error().
 * Threads may share a plan, but not while one of them chooses for it, tunes it or destroys it.
 */
#ifndef CUDAKERN_H_
#define CUDAKERN_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum cudakern_status {
  CUDAKERN_OK = 0,
  CUDAKERN_INVALID_ARGUMENT = 1,
  CUDAKERN_UNSUPPORTED = 2, /* well formed, but refused by this build, GPU or variant */
  CUDAKERN_OUT_OF_MEMORY = 3,
  CUDAKERN_CUDA_ERROR = 4,
  CUDAKERN_INTERNAL_ERROR = 5
} cudakern_status;

/* Why this thread's latest failed call failed. Never NULL. */
const char* cudakern_last_error(void);

const char* cudakern_version(void);

/* ---- Variants ---- */

typedef struct cudakern_variant {
  const char* name;
  const char* family;       /* such as "matmul", which has every matrix product */
  const char* architecture; /* "sm90" runs on Hopper alone, "portable" on every supported GPU */
} cudakern_variant;

/* The variants in this build, from index 0 up; NULL after the last. */
const cudakern_variant* cudakern_variant_at(size_t index);

/* ---- Making a plan ---- */

typedef struct cudakern_plan cudakern_plan;

/* Each planning function takes `described`, which is NULL to plan for the tensors' own GPU. A plan
 * for a described GPU needs no driver, and does everything but run and tune. */
typedef struct cudakern_gpu {
  int capability; /* 90 for compute capability 9.0 */
  int sm_count;
  int shared_bytes_per_block;
  int64_t l2_bytes;
  int64_t bytes_per_second;
} cudakern_gpu;

/* Values of `activation`. */
enum {
  CUDAKERN_IDENTITY = 0,
  CUDAKERN_RELU = 1,
  CUDAKERN_RELU6 = 2,
  CUDAKERN_HARDSWISH = 3,
  CUDAKERN_GELU = 4,
  CUDAKERN_GELU_TANH = 5,
  CUDAKERN_SILU = 6,
  CUDAKERN_SIGMOID = 7,
  CUDAKERN_QUICK_GELU = 8 /* x * sigmoid(1.702 x) */
};

/* Bits of `flags`. Each function lists those that it takes. */
enum {
  CUDAKERN_ALLOW_TF32 = 1 << 0,        /* float32 operands may be rounded to TF32's precision */
  CUDAKERN_ALLOW_BF16 = 1 << 1,        /* or to bfloat16 */
  CUDAKERN_FAST_ACCUMULATION = 1 << 2, /* fp8's sums may stay in the tensor cores */
  CUDAKERN_TRANSPOSED = 1 << 3,
  CUDAKERN_INCOMING = 1 << 4,       /* trimul's direction; otherwise outgoing */
  CUDAKERN_HIDDEN_GATE = 1 << 5,    /* trimul's g_out is [H, C], and comes before p_out */
  CUDAKERN_ADD_RESIDUAL = 1 << 6,   /* out is x plus the update */
  CUDAKERN_IN_PLACE = 1 << 7,       /* the op works in the least memory, and out may be x itself */
  CUDAKERN_ENDING_NODE = 1 << 8,    /* attention goes along x's columns; otherwise along its rows */
  CUDAKERN_TRANSPOSE_BIAS = 1 << 9, /* the logit of query j and key k takes the bias of [k, j] */
  CUDAKERN_DIVIDE_LAST = 1 << 10    /* the outer product's count divides the output's bias too */
};

/* out = a b, by numpy.matmul's rules for vectors, batches and broadcasting. int8 gives int32, and
 * 16-bit floats may give float32. Flags: ALLOW_TF32. */
cudakern_status cudakern_plan_matmul(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* a, const DLTensor* b, const DLTensor* out,
                                     unsigned flags);

/* out [..., N] = activation(x [..., K] weight[N, K]^T + bias? + residual?). Those two broadcast
 * to out; if there are both, the bias must be the same in each row. Flags: ALLOW_TF32. */
cudakern_status cudakern_plan_linear(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* x, const DLTensor* weight,
                                     const DLTensor* bias, const DLTensor* residual,
                                     const DLTensor* out, int activation, unsigned flags);

/* out [..., N] = activation(gate) up, which are the first and second halves of
 * x [..., K] weight[2N, K]^T + bias?, which is one value or one row. Flags: ALLOW_TF32. */
cudakern_status cudakern_plan_gated_linear(cudakern_plan** plan, const cudakern_gpu* described,
                                           const DLTensor* x, const DLTensor* weight,
                                           const DLTensor* bias, const DLTensor* out,
                                           int activation, unsigned flags);

/* out [M, N] = (a [M, K] b [K, N]) scale_a scale_b + bias? [N], for int8 or fp8. A scale is
 * float32: one element, or one for each row of a, or for each column of b.
 * Flags: FAST_ACCUMULATION. */
cudakern_status cudakern_plan_scaled_mm(cudakern_plan** plan, const cudakern_gpu* described,
                                        const DLTensor* a, const DLTensor* b,
                                        const DLTensor* scale_a, const DLTensor* scale_b,
                                        const DLTensor* bias, const DLTensor* out, unsigned flags);

/* out [T, N] = the rows of a [T, K] in group g, times b[g], for b [G, K, N]. offsets [G] is int32,
 * and holds each group's end. Rows after the last end give zeros. */
cudakern_status cudakern_plan_grouped_mm(cudakern_plan** plan, const cudakern_gpu* described,
                                         const DLTensor* a, const DLTensor* b,
                                         const DLTensor* offsets, const DLTensor* out);

/* int8 or fp8 values [..., K] and float32 scales [..., 1], whose product is nearest to x. */
cudakern_status cudakern_plan_quantize_rows(cudakern_plan** plan, const cudakern_gpu* described,
                                            const DLTensor* x, const DLTensor* values,
                                            const DLTensor* scales);

/* out = activation(convolution(x, weight) + bias? + residual?), in PyTorch's shapes: x is
 * [N, C, ...] with 1 to 3 spatial axes. stride, padding and dilation hold a value for each of
 * those, or are NULL for 1, 0 and 1. A transposed convolution's output padding follows from the
 * shape of out. Flags: ALLOW_TF32, TRANSPOSED. */
cudakern_status cudakern_plan_conv(cudakern_plan** plan, const cudakern_gpu* described,
                                   const DLTensor* x, const DLTensor* weight, const DLTensor* bias,
                                   const DLTensor* residual, const DLTensor* out, const int* stride,
                                   const int* padding, const int* dilation, int groups,
                                   int activation, unsigned flags);

/* out = activation((x - mean) / sqrt(variance + eps) weight? + bias? + residual?), for x
 * [N, C, ...] and vectors [C]. */
cudakern_status cudakern_plan_batch_norm(cudakern_plan** plan, const cudakern_gpu* described,
                                         const DLTensor* x, const DLTensor* mean,
                                         const DLTensor* variance, const DLTensor* weight,
                                         const DLTensor* bias, const DLTensor* residual,
                                         const DLTensor* out, double eps, int activation);

/* The same with the batch's mean and biased variance, which it writes: in float32, or in float64
 * for such an x. It updates running_mean? and running_variance? as PyTorch does. */
cudakern_status cudakern_plan_batch_norm_training(
    cudakern_plan** plan, const cudakern_gpu* described, const DLTensor* x, const DLTensor* mean,
    const DLTensor* variance, const DLTensor* weight, const DLTensor* bias,
    const DLTensor* residual, const DLTensor* out, const DLTensor* running_mean,
    const DLTensor* running_variance, double momentum, double eps, int activation);

/* The maxima of windows of x [N, C, H, W]. Each array holds the value for H, then that for W.
 * stride, padding and dilation may be NULL for kernel_size, 0 and 1. The shape of out says whether
 * a last, partial window counts (PyTorch's ceil_mode). */
cudakern_status cudakern_plan_max_pool2d(cudakern_plan** plan, const cudakern_gpu* described,
                                         const DLTensor* x, const DLTensor* out,
                                         const int* kernel_size, const int* stride,
                                         const int* padding, const int* dilation);

/* Places in trimul's array of tensors. The mask, the biases and the norms' weights may be NULL. */
enum {
  CUDAKERN_TRIMUL_X,               /* [..., N, N, C] */
  CUDAKERN_TRIMUL_MASK,            /* broadcasts to [..., N, N] */
  CUDAKERN_TRIMUL_NORM_IN_WEIGHT,  /* [C] */
  CUDAKERN_TRIMUL_NORM_IN_BIAS,    /* [C] */
  CUDAKERN_TRIMUL_P_IN_WEIGHT,     /* [2H, C] */
  CUDAKERN_TRIMUL_P_IN_BIAS,       /* [2H] */
  CUDAKERN_TRIMUL_G_IN_WEIGHT,     /* [2H, C] */
  CUDAKERN_TRIMUL_G_IN_BIAS,       /* [2H] */
  CUDAKERN_TRIMUL_NORM_OUT_WEIGHT, /* [H] */
  CUDAKERN_TRIMUL_NORM_OUT_BIAS,   /* [H] */
  CUDAKERN_TRIMUL_P_OUT_WEIGHT,    /* [C, H] */
  CUDAKERN_TRIMUL_P_OUT_BIAS,      /* [C] */
  CUDAKERN_TRIMUL_G_OUT_WEIGHT,    /* [C, C], or [H, C] with HIDDEN_GATE */
  CUDAKERN_TRIMUL_G_OUT_BIAS,      /* [C], or [H] */
  CUDAKERN_TRIMUL_OUT,             /* x's shape and dtype */
  CUDAKERN_TRIMUL_TENSORS
};

/* AlphaFold's triangle multiplicative update.
 * Flags: INCOMING, HIDDEN_GATE, ADD_RESIDUAL, IN_PLACE, ALLOW_TF32, ALLOW_BF16. */
cudakern_status cudakern_plan_trimul(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* const tensors[CUDAKERN_TRIMUL_TENSORS],
                                     double eps, unsigned flags);

/* out = softmax(scale q k^T + bias) v, for q and out [B, R, heads, Q, D], and k and v
 * [B, R, heads, K, D]. q, k and v have out's dtype, or are float32 beside a 16-bit out. These
 * broadcast, and at most one of the last two is given:
 *   bias         [B, 1, heads, Q, K]  of any float type
 *   mask?        [B, R, 1, 1, K]      where it is zero, the logit is -1e9
 *   kv_lengths?  [B, R, 1, 1, 1]      int32 or int64: masks the keys from this one on, and
 *                                     0 gives zeros
 * The usual scale is 1 / sqrt(D). Flags: ALLOW_TF32. */
cudakern_status cudakern_plan_triangle_attention(cudakern_plan** plan,
                                                 const cudakern_gpu* described, const DLTensor* q,
                                                 const DLTensor* k, const DLTensor* v,
                                                 const DLTensor* bias, const DLTensor* mask,
                                                 const DLTensor* kv_lengths, const DLTensor* out,
                                                 double scale, unsigned flags);

/* Places in triangle_self_attention's array of tensors, where H = heads D. */
enum {
  CUDAKERN_SELF_ATTENTION_X,           /* [..., N, N, C] */
  CUDAKERN_SELF_ATTENTION_MASK,        /* ? broadcasts to [..., N, N] */
  CUDAKERN_SELF_ATTENTION_NORM_WEIGHT, /* ? [C] */
  CUDAKERN_SELF_ATTENTION_NORM_BIAS,   /* ? [C] */
  CUDAKERN_SELF_ATTENTION_Q_WEIGHT,    /* [H, C] */
  CUDAKERN_SELF_ATTENTION_K_WEIGHT,    /* [H, C] */
  CUDAKERN_SELF_ATTENTION_V_WEIGHT,    /* [H, C] */
  CUDAKERN_SELF_ATTENTION_BIAS_WEIGHT, /* [heads, C] */
  CUDAKERN_SELF_ATTENTION_GATE_WEIGHT, /* [H, C] */
  CUDAKERN_SELF_ATTENTION_GATE_BIAS,   /* ? [H] */
  CUDAKERN_SELF_ATTENTION_OUT_WEIGHT,  /* [C, H] */
  CUDAKERN_SELF_ATTENTION_OUT_BIAS,    /* ? [C] */
  CUDAKERN_SELF_ATTENTION_OUT,         /* x's shape and dtype */
  CUDAKERN_SELF_ATTENTION_TENSORS
};

/* AlphaFold's triangle attention layer, from its norm to its output projection.
 * Flags: ENDING_NODE, TRANSPOSE_BIAS, ADD_RESIDUAL, IN_PLACE, ALLOW_TF32, ALLOW_BF16. */
cudakern_status cudakern_plan_triangle_self_attention(
    cudakern_plan** plan, const cudakern_gpu* described,
    const DLTensor* const tensors[CUDAKERN_SELF_ATTENTION_TENSORS], double eps, unsigned flags);

/* Places in transition's array of tensors. */
enum {
  CUDAKERN_TRANSITION_X,           /* [..., C] */
  CUDAKERN_TRANSITION_NORM_WEIGHT, /* ? [C] */
  CUDAKERN_TRANSITION_NORM_BIAS,   /* ? [C] */
  CUDAKERN_TRANSITION_UP_WEIGHT,   /* [H, C] */
  CUDAKERN_TRANSITION_UP_BIAS,     /* ? [H] */
  CUDAKERN_TRANSITION_GATE_WEIGHT, /* ? [H, C] */
  CUDAKERN_TRANSITION_GATE_BIAS,   /* ? [H] */
  CUDAKERN_TRANSITION_DOWN_WEIGHT, /* [M, H], where M is C with ADD_RESIDUAL */
  CUDAKERN_TRANSITION_DOWN_BIAS,   /* ? [M] */
  CUDAKERN_TRANSITION_MASK,        /* ? broadcasts to [...] */
  CUDAKERN_TRANSITION_OUT,         /* [..., M], of x's dtype */
  CUDAKERN_TRANSITION_TENSORS
};

/* out = mask? down(activation(gate(z)) up(z)), or with no gate mask? down(activation(up(z))), for
 * z = LayerNorm(x). Flags: ADD_RESIDUAL, IN_PLACE, ALLOW_TF32, ALLOW_BF16. */
cudakern_status cudakern_plan_transition(cudakern_plan** plan, const cudakern_gpu* described,
                                         const DLTensor* const tensors[CUDAKERN_TRANSITION_TENSORS],
                                         double eps, int activation, unsigned flags);

/* out [..., heads, I, J] = LayerNorm(z [..., I, J, C]) weight[heads, C]^T + bias? [heads], in z's
 * dtype. norm_weight? and norm_bias? are [C]. Flags: ALLOW_TF32, ALLOW_BF16. */
cudakern_status cudakern_plan_pair_bias(cudakern_plan** plan, const cudakern_gpu* described,
                                        const DLTensor* z, const DLTensor* norm_weight,
                                        const DLTensor* norm_bias, const DLTensor* weight,
                                        const DLTensor* bias, const DLTensor* out, double eps,
                                        unsigned flags);

/* Places in outer_product_mean's array of tensors. */
enum {
  CUDAKERN_OUTER_PRODUCT_M,           /* [..., S, N, C] */
  CUDAKERN_OUTER_PRODUCT_MASK,        /* ? broadcasts to [..., S, N] */
  CUDAKERN_OUTER_PRODUCT_NORM_WEIGHT, /* ? [C] */
  CUDAKERN_OUTER_PRODUCT_NORM_BIAS,   /* ? [C] */
  CUDAKERN_OUTER_PRODUCT_A_WEIGHT,    /* [A, C] */
  CUDAKERN_OUTER_PRODUCT_A_BIAS,      /* ? [A] */
  CUDAKERN_OUTER_PRODUCT_B_WEIGHT,    /* [B, C] */
  CUDAKERN_OUTER_PRODUCT_B_BIAS,      /* ? [B] */
  CUDAKERN_OUTER_PRODUCT_OUT_WEIGHT,  /* [Cz, A B] */
  CUDAKERN_OUTER_PRODUCT_OUT_BIAS,    /* ? [Cz] */
  CUDAKERN_OUTER_PRODUCT_OUT,         /* [..., N, N, Cz], of m's dtype */
  CUDAKERN_OUTER_PRODUCT_TENSORS
};

/* AlphaFold's outer product mean, from its norm to its output projection. `count_eps` is added to
 * each pair's count of sequences; if it is NULL, a count is at least 1.
 * Flags: DIVIDE_LAST, ALLOW_TF32, ALLOW_BF16. */
cudakern_status cudakern_plan_outer_product_mean(
    cudakern_plan** plan, const cudakern_gpu* described,
    const DLTensor* const tensors[CUDAKERN_OUTER_PRODUCT_TENSORS], double eps,
    const double* count_eps, unsigned flags);

/* Places in pair_weighted_averaging's array of tensors, where H = heads D. */
enum {
  CUDAKERN_AVERAGING_M,                /* [..., S, N, C] */
  CUDAKERN_AVERAGING_Z,                /* [..., N, N, Cz], of m's dtype */
  CUDAKERN_AVERAGING_MASK,             /* ? broadcasts to [..., N, N] */
  CUDAKERN_AVERAGING_NORM_WEIGHT,      /* ? [C] */
  CUDAKERN_AVERAGING_NORM_BIAS,        /* ? [C] */
  CUDAKERN_AVERAGING_PAIR_NORM_WEIGHT, /* ? [Cz] */
  CUDAKERN_AVERAGING_PAIR_NORM_BIAS,   /* ? [Cz] */
  CUDAKERN_AVERAGING_BIAS_WEIGHT,      /* [heads, Cz] */
  CUDAKERN_AVERAGING_VALUE_WEIGHT,     /* [H, C] */
  CUDAKERN_AVERAGING_VALUE_BIAS,       /* ? [H] */
  CUDAKERN_AVERAGING_GATE_WEIGHT,      /* [H, C] */
  CUDAKERN_AVERAGING_GATE_BIAS,        /* ? [H] */
  CUDAKERN_AVERAGING_OUT_WEIGHT,       /* [M, H] */
  CUDAKERN_AVERAGING_OUT_BIAS,         /* ? [M] */
  CUDAKERN_AVERAGING_OUT,              /* [..., S, N, M], of m's dtype */
  CUDAKERN_AVERAGING_TENSORS
};

/* AlphaFold 3's pair-weighted averaging, from its norms to its output projection.
 * Flags: ALLOW_TF32, ALLOW_BF16. */
cudakern_status cudakern_plan_pair_weighted_averaging(
    cudakern_plan** plan, const cudakern_gpu* described,
    const DLTensor* const tensors[CUDAKERN_AVERAGING_TENSORS], double eps, unsigned flags);

/* out[i] = start + i step, for out [N]. */
cudakern_status cudakern_plan_arange(cudakern_plan** plan, const cudakern_gpu* described,
                                     const DLTensor* out, double start, double step);

/* out = a + alpha b. Both are broadcast to out's shape and converted to its dtype, which must hold
 * floats if either does. out may be a or b itself. */
cudakern_status cudakern_plan_add(cudakern_plan** plan, const cudakern_gpu* described,
                                  const DLTensor* a, const DLTensor* b, const DLTensor* out,
                                  double alpha);

/* out = the polynomial of each element of x, whose highest power has the first coefficient. out may
 * be x itself. */
cudakern_status cudakern_plan_polynomial_activation(cudakern_plan** plan,
                                                    const cudakern_gpu* described,
                                                    const DLTensor* x, const DLTensor* out,
                                                    const double* coefficients, size_t count);

/* out[i] = lam x[i] + (1 - lam) x[permutation[i]], for x [B, ...] of out's dtype or uint8. lams?
 * [B] gives each sample its own lam. A sample with an index out of range comes out as NaN. */
cudakern_status cudakern_plan_mixup(cudakern_plan** plan, const cudakern_gpu* described,
                                    const DLTensor* x, const DLTensor* lams,
                                    const DLTensor* permutation, const DLTensor* out, double lam);

/* The same for labels, which are classes [B] or soft ones [B, K]. Classes need an out of 32 or 64
 * bits. out [B, K] is then scaled by 1 - smoothing, and gains smoothing / K. */
cudakern_status cudakern_plan_mixup_labels(cudakern_plan** plan, const cudakern_gpu* described,
                                           const DLTensor* labels, const DLTensor* lams,
                                           const DLTensor* permutation, const DLTensor* out,
                                           double lam, double smoothing);

/* Takes NULL too. Launches that are still pending do not need the plan. */
void cudakern_destroy(cudakern_plan* plan);

/* ---- Running it ---- */

/* Both cudaStream_t and CUstream. NULL is the legacy default stream. */
typedef struct CUstream_st* cudakern_stream;

enum { CUDAKERN_WORKSPACE_ALIGNMENT = 256 };

/* What cudakern_run() needs. It changes with the plan's choice. */
size_t cudakern_workspace_bytes(const cudakern_plan* plan);

/* Enqueues the op. It neither waits nor allocates, so a CUDA graph may capture it. The workspace is
 * device memory with any contents, which nothing else may use until the launches have finished. */
cudakern_status cudakern_run(const cudakern_plan* plan, const DLTensor* const* tensors,
                             size_t count, void* workspace, size_t workspace_bytes,
                             cudakern_stream stream);

/* ---- Choosing its variant ---- */

/* What the plan runs, as text for cudakern_choose(): a variant and its arguments, such as
 * "name split=4", then after each "; " the same for a part that it hands to another family.
 * It is "" if there is nothing to write, and is valid until the plan is changed or destroyed. */
const char* cudakern_choice(const cudakern_plan* plan);

/* The choices that accept the plan's problem, from index 0 up in the order of their estimated
 * times; NULL after the last. They are valid as long as the plan. */
const char* cudakern_candidate_at(const cudakern_plan* plan, size_t index);

/* Takes a choice, or just a variant's name. If it fails, the plan is as it was. */
cudakern_status cudakern_choose(cudakern_plan* plan, const char* choice);

/* Measures candidates on these tensors for about `seconds` at most, and chooses the fastest. It
 * waits for the stream, allocates its own scratch memory, and writes none of the tensors. If it
 * fails, the plan is as it was. It leaves a pointwise plan alone. */
cudakern_status cudakern_tune(cudakern_plan* plan, const DLTensor* const* tensors, size_t count,
                              double seconds, cudakern_stream stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* CUDAKERN_H_ */
