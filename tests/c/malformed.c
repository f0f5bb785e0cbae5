/* Whatever is wrong with a DLTensor, a workspace or a handle, the call says so. It needs no GPU. */
#include <math.h>
#include <string.h>

#include "expect.h"

static cudakern_plan* plan;
static DLTensor *a, *b, *out;

static void reset(void) { a = TENSOR(F16, 4, 8), b = TENSOR(F16, 8, 16), out = TENSOR(F16, 4, 16); }

static cudakern_status try_plan(void) {
  cudakern_plan* made = (cudakern_plan*)&made;
  cudakern_status status = cudakern_plan_matmul(&made, &H100, a, b, out, 0);
  EXPECT((status == CUDAKERN_OK) == (made != NULL));
  cudakern_destroy(made);
  reset();
  return status;
}

static cudakern_status try_run(void) {
  const DLTensor* tensors[] = {a, b, out};
  cudakern_status status = cudakern_run(plan, tensors, 3, NULL, 0, NULL);
  reset();
  return status;
}

/* The last of the checks: all that comes before it has passed. */
#define SOUND "the plan is for a described GPU"

static void test_descriptions(cudakern_status (*attempt)(void)) {
  EXPECT_INVALID((b = NULL, attempt()), "b is NULL");
  EXPECT_INVALID((a->shape = NULL, attempt()), "a has dimensions, but its shape is NULL");
  EXPECT_INVALID((a->ndim = -1, attempt()), "a has ndim -1");
  EXPECT_INVALID((a->ndim = 1 << 30, attempt()), "a has ndim 1073741824");
  EXPECT_INVALID((a->shape[0] = -4, attempt()), "a has shape [-4, 8]");
  EXPECT_INVALID((a->shape[0] = a->shape[1] = (int64_t)1 << 32, attempt()), "2^40 elements");
  EXPECT_INVALID((a->shape[0] = INT64_MAX, a->shape[1] = 0, attempt()), "2^40 elements");
  EXPECT_INVALID((b->strides = INT64S(16, -1), attempt()), "b has stride -1 in dimension 1");
  EXPECT_INVALID((b->strides = INT64S(INT64_MAX, 1), attempt()), "must span at most 2^40");
  EXPECT_INVALID((a->dtype.lanes = 4, attempt()), "a has 4 lanes");
  EXPECT_INVALID((a->dtype.lanes = 0, attempt()), "a has 0 lanes");
  EXPECT_INVALID((a->dtype.bits = 4, attempt()), "a has type code 2 with 4 bits");
  EXPECT_INVALID((a->dtype.code = 200, attempt()), "it must be one of float16, bfloat16");
  EXPECT_INVALID((b->device.device_type = kDLCPU, attempt()), "b has device type 1");
  EXPECT_INVALID((a->device.device_id = -1, attempt()), "and id -1");
  EXPECT_INVALID((out->device.device_id = 1, attempt()), "out is on GPU 1");
  EXPECT_INVALID((a->byte_offset = 1, attempt()), "a multiple of its element's 2 bytes");
  EXPECT_INVALID((a->byte_offset = UINT64_MAX - 15, attempt()), "past the end of all memory");
}

static void test_planning(void) {
  EXPECT_OK(try_plan());
  EXPECT_OK((a->data = b->data = out->data = NULL, try_plan()));
  EXPECT_OK((a->byte_offset = 2, b->strides = INT64S(0, 1), try_plan()));
  EXPECT_OK((a->shape[0] = out->shape[0] = 1, a->strides = INT64S(INT64_MIN, 1), try_plan()));
  EXPECT_INVALID((out->strides = INT64S(0, 1), try_plan()), "its elements may share memory");
  EXPECT_INVALID((out->strides = INT64S(15, 1), try_plan()), "its elements may share memory");
  EXPECT_INVALID(cudakern_plan_matmul(NULL, &H100, a, b, out, 0), "plan is NULL");

  cudakern_gpu gpu = H100;
  gpu.sm_count = 0;
  EXPECT_INVALID(cudakern_plan_matmul(&plan, &gpu, a, b, out, 0), "positive fields");
  gpu = H100, gpu.capability = 75;
  EXPECT_STATUS(cudakern_plan_matmul(&plan, &gpu, a, b, out, 0), CUDAKERN_UNSUPPORTED,
                "has compute capability 7.5, and cudakern needs 8.0");
  a->device.device_id = b->device.device_id = out->device.device_id = 1000;
  EXPECT_STATUS(cudakern_plan_matmul(&plan, NULL, a, b, out, 0), CUDAKERN_CUDA_ERROR, "failed");
  reset();
}

static void test_running(void) {
  EXPECT_INVALID(try_run(), SOUND);
  EXPECT_INVALID((a->strides = INT64S(8, 1), a->byte_offset = 32, try_run()), SOUND);
  EXPECT_INVALID((b->data = a->data, try_run()), SOUND);
  EXPECT_INVALID((out->data = a->data, out->byte_offset = 64, try_run()), SOUND);
  EXPECT_INVALID((out->data = a->data, out->byte_offset = 48, try_run()), "out overlaps a");
  EXPECT_INVALID((b->data = out->data, b->byte_offset = 112, try_run()), "out overlaps b");
  EXPECT_INVALID((a->data = NULL, a->byte_offset = 16, try_run()), "its data is NULL");
  EXPECT_INVALID((a->byte_offset = 8, try_run()), "a is aligned to 8 bytes; the plan is for 16");
  EXPECT_INVALID((a->shape[0] = 3, try_run()),
                 "a is float16 [3, 8]; the plan is for float16 [4, 8]");
  EXPECT_INVALID((a->dtype = BF16, try_run()), "a is bfloat16");
  EXPECT_INVALID((a->strides = INT64S(1, 4), try_run()), "with strides [1, 4]");

  const DLTensor* tensors[] = {a, b, out};
  EXPECT_INVALID(cudakern_run(plan, tensors, 2, NULL, 0, NULL), "count is 2; the op takes 3");
  EXPECT_INVALID(cudakern_run(plan, NULL, 3, NULL, 0, NULL), "tensors is NULL");
  EXPECT_INVALID(cudakern_run(NULL, tensors, 3, NULL, 0, NULL), "plan is NULL");
  EXPECT_INVALID(cudakern_tune(NULL, tensors, 3, 1, NULL), "plan is NULL");
  EXPECT_INVALID(cudakern_tune(plan, tensors, 2, 1, NULL), "count is 2");
  EXPECT_INVALID(cudakern_tune(plan, tensors, 3, 0, NULL), "seconds is 0");
  EXPECT_INVALID(cudakern_tune(plan, tensors, 3, NAN, NULL), "seconds is");
  EXPECT_INVALID(cudakern_tune(plan, tensors, 3, 1, NULL), SOUND);
  EXPECT(!cudakern_workspace_bytes(NULL) && !*cudakern_choice(NULL));
  EXPECT(!cudakern_candidate_at(NULL, 0));
}

static void test_workspace_and_in_place(unsigned flags) {
  const DLTensor* tensors[CUDAKERN_TRIMUL_TENSORS];
  size_t count = COUNT(tensors);
  describe_trimul(tensors, BF16, 64, 64);
  cudakern_plan* update;
  if (!EXPECT_OK(cudakern_plan_trimul(&update, &H100, tensors, 1e-5, flags))) return;
  size_t bytes = cudakern_workspace_bytes(update);
  uintptr_t address = (uintptr_t)TENSOR(U8, 1)->data;
  void* workspace = (void*)address;
  DLTensor x = *tensors[CUDAKERN_TRIMUL_X];

  EXPECT_INVALID(cudakern_run(update, tensors, count, workspace, bytes, NULL), SOUND);
  EXPECT_INVALID(cudakern_run(update, tensors, count, workspace, bytes - 1, NULL), "plan needs");
  EXPECT_INVALID(cudakern_run(update, tensors, count, NULL, bytes, NULL), "workspace is NULL");
  EXPECT_INVALID(cudakern_run(update, tensors, count, (void*)(address + 128), bytes, NULL),
                 "a multiple of 256");
  EXPECT_INVALID(cudakern_run(update, tensors, count, x.data, bytes, NULL), "workspace overlaps x");

  tensors[CUDAKERN_TRIMUL_OUT] = &x;
  EXPECT_INVALID(cudakern_run(update, tensors, count, workspace, bytes, NULL),
                 flags & CUDAKERN_IN_PLACE ? SOUND : "out overlaps x");
  x.byte_offset = 16;
  EXPECT_INVALID(cudakern_run(update, tensors, count, workspace, bytes, NULL), "out overlaps x");
  tensors[CUDAKERN_TRIMUL_MASK] = TENSOR(BF16, 64, 64);
  EXPECT_INVALID(cudakern_run(update, tensors, count, workspace, bytes, NULL),
                 "mask is given, but was NULL");
  cudakern_destroy(update);
}

static void test_two_outputs(void) {
  DLTensor *x = TENSOR(F16, 4, 8), *values = TENSOR(I8, 4, 8), *scales = TENSOR(F32, 4, 1);
  cudakern_plan* quantize;
  if (!EXPECT_OK(cudakern_plan_quantize_rows(&quantize, &H100, x, values, scales))) return;
  scales->data = values->data;
  const DLTensor* tensors[] = {x, values, scales};
  EXPECT_INVALID(cudakern_run(quantize, tensors, 3, NULL, 0, NULL), "values overlaps scales");
  cudakern_destroy(quantize);
}

int main(void) {
  EXPECT(!strcmp(cudakern_last_error(), ""));
  reset();
  test_descriptions(try_plan);
  test_planning();
  EXPECT_OK(cudakern_plan_matmul(&plan, &H100, a, b, out, 0));
  test_descriptions(try_run);
  test_running();
  cudakern_destroy(plan);
  test_workspace_and_in_place(0);
  test_workspace_and_in_place(CUDAKERN_IN_PLACE);
  test_two_outputs();
  return verdict();
}
