/* Listing variants, naming one, and reading a choice back. It needs no GPU. */
#include <stdio.h>
#include <string.h>

#include "expect.h"

static int starts_with(const char* choice, const char* name) {
  return strcspn(choice, " ;") == strlen(name) && !strncmp(choice, name, strlen(name));
}

static const cudakern_variant* variant_of(const char* choice) {
  const cudakern_variant* variant;
  for (size_t i = 0; (variant = cudakern_variant_at(i)); ++i) {
    if (starts_with(choice, variant->name)) break;
  }
  return variant;
}

static cudakern_plan* plan_gemm(const cudakern_gpu* gpu, DLDataType dtype) {
  cudakern_plan* plan;
  EXPECT_OK(cudakern_plan_matmul(&plan, gpu, TENSOR(dtype, 256, 4096), TENSOR(dtype, 4096, 512),
                                 TENSOR(dtype, 256, 512), 0));
  return plan;
}

/* Each candidate can be named, and its choice gives another plan the same one. */
static void test_candidates(cudakern_plan* plan, cudakern_plan* other, const char* family) {
  EXPECT(cudakern_candidate_at(plan, 0) != NULL);
  const char* candidate;
  for (size_t i = 0; (candidate = cudakern_candidate_at(plan, i)); ++i) {
    const cudakern_variant* variant = variant_of(candidate);
    if (!EXPECT(variant && !strcmp(variant->family, family))) break;
    EXPECT_OK(cudakern_choose(plan, variant->name));
    EXPECT(starts_with(cudakern_choice(plan), variant->name));
    EXPECT_OK(cudakern_choose(plan, candidate));
    EXPECT(!strncmp(cudakern_choice(plan), candidate, strlen(candidate)));
    EXPECT_OK(cudakern_choose(other, cudakern_choice(plan)));
    EXPECT(!strcmp(cudakern_choice(other), cudakern_choice(plan)));
    EXPECT(cudakern_workspace_bytes(other) == cudakern_workspace_bytes(plan));
  }
  cudakern_destroy(plan);
  cudakern_destroy(other);
}

static void test_the_first_choice_is_no_slow_one(void) {
  cudakern_plan *plan = plan_gemm(&H100, BF16), *wide = plan_gemm(&H100, F64);
  EXPECT(starts_with(cudakern_choice(wide), "matmul_tile"));
  if (cudakern_candidate_at(plan, 2)) EXPECT(!starts_with(cudakern_choice(plan), "matmul_tile"));
  cudakern_destroy(plan);
  cudakern_destroy(wide);

  EXPECT_OK(cudakern_plan_conv(&plan, &H100, TENSOR(F16, 8, 64, 30, 30), TENSOR(F16, 64, 1, 3, 3),
                               NULL, NULL, TENSOR(F16, 8, 64, 28, 28), NULL, NULL, NULL, 64, 0, 0));
  EXPECT(strstr(cudakern_choice(plan), "conv_stencil") != NULL);
  cudakern_destroy(plan);
}

static cudakern_plan* plan_sized(const cudakern_gpu* gpu, int64_t m, int64_t n, int64_t k) {
  cudakern_plan* plan;
  EXPECT_OK(
      cudakern_plan_matmul(&plan, gpu, TENSOR(F16, m, k), TENSOR(F16, k, n), TENSOR(F16, m, n), 0));
  return plan;
}

static void test_the_default_follows_the_sizes(const cudakern_gpu* gpu) {
  cudakern_plan *skinny = plan_sized(gpu, 1, 4096, 4096),
                *large = plan_sized(gpu, 8192, 8192, 8192);
  EXPECT(!strcmp(cudakern_choice(skinny), cudakern_candidate_at(skinny, 0)));
  EXPECT(!strcmp(cudakern_choice(large), cudakern_candidate_at(large, 0)));
  EXPECT(strcmp(cudakern_choice(skinny), cudakern_choice(large)) != 0);
  cudakern_destroy(skinny);
  cudakern_destroy(large);
}

/* running.c runs this product without a workspace. */
static void test_a_tiny_product_needs_no_workspace(const cudakern_gpu* gpu) {
  cudakern_plan* plan = plan_sized(gpu, 64, 64, 64);
  EXPECT(cudakern_workspace_bytes(plan) == 0);
  cudakern_destroy(plan);
}

static void test_a_gpu_gets_only_what_it_runs(void) {
  cudakern_plan* plan = plan_gemm(&A100, BF16);
  const cudakern_variant* variant;
  for (size_t i = 0; (variant = cudakern_variant_at(i)); ++i) {
    if (!strcmp(variant->architecture, "sm90") || strcmp(variant->family, "matmul")) {
      EXPECT_STATUS(cudakern_choose(plan, variant->name), CUDAKERN_UNSUPPORTED, variant->name);
    }
  }
  cudakern_destroy(plan);
}

static void test_a_bad_choice_changes_nothing(void) {
  cudakern_plan* plan = plan_gemm(&H100, BF16);
  EXPECT_OK(cudakern_choose(plan, "matmul_naive"));
  const char* garbled[] = {"",         " ",          "matmul_tile;", "matmul_tile split", "x =1",
                           "x split=", "x split=-1", "x a=1 a=2",    "x a=99999999999"};
  for (size_t i = 0; i < COUNT(garbled); ++i) {
    EXPECT_INVALID(cudakern_choose(plan, garbled[i]), "it must be a variant's name");
  }
  EXPECT_INVALID(cudakern_choose(plan, NULL), "choice is NULL");
  EXPECT_INVALID(cudakern_choose(NULL, "matmul_tile"), "plan is NULL");
  EXPECT_STATUS(cudakern_choose(plan, "nothing"), CUDAKERN_UNSUPPORTED, "nothing is not among");
  EXPECT_STATUS(cudakern_choose(plan, "matmul_tile split=2"), CUDAKERN_UNSUPPORTED, "no arguments");
  EXPECT_STATUS(cudakern_choose(plan, "matmul_tile; matmul_tile"), CUDAKERN_UNSUPPORTED, "0 parts");
  EXPECT(!strcmp(cudakern_choice(plan), "matmul_naive"));
  cudakern_destroy(plan);
}

static cudakern_plan* plan_trimul(void) {
  const DLTensor* tensors[CUDAKERN_TRIMUL_TENSORS];
  cudakern_plan* plan;
  describe_trimul(tensors, BF16, 100, 128);
  EXPECT_OK(cudakern_plan_trimul(&plan, &H100, tensors, 1e-5, 0));
  return plan;
}

static void test_a_part_can_be_named(void) {
  cudakern_plan* plan = plan_trimul();
  const char* part = strstr(cudakern_choice(plan), "; ");
  EXPECT(part && !strcmp(variant_of(part + 2)->family, "matmul"));
  char choice[512];
  snprintf(choice, sizeof choice, "%s; matmul_naive", cudakern_candidate_at(plan, 0));
  EXPECT_OK(cudakern_choose(plan, choice));
  EXPECT(!strcmp(cudakern_choice(plan), choice));
  cudakern_destroy(plan);
}

static cudakern_plan* plan_self_attention(void) {
  const DLTensor* tensors[CUDAKERN_SELF_ATTENTION_TENSORS];
  cudakern_plan* plan;
  describe_self_attention(tensors, BF16, 100, 128, 128, 4);
  EXPECT_OK(cudakern_plan_triangle_self_attention(&plan, &H100, tensors, 1e-5, 0));
  return plan;
}

static void test_a_part_has_parts_of_its_own(void) {
  cudakern_plan *plan = plan_self_attention(), *other = plan_self_attention();
  /* The projection hands over four products. */
  const char* choice =
      "self_attention_composed bands=0; projection_composed bands=0; matmul_naive; matmul_tile; "
      "matmul_naive; matmul_tile; attention_plain; transition_composed bands=0; matmul_naive";
  EXPECT_OK(cudakern_choose(plan, choice));
  EXPECT(!strncmp(cudakern_choice(plan), choice, strlen(choice)));
  EXPECT_OK(cudakern_choose(other, cudakern_choice(plan)));
  EXPECT(!strcmp(cudakern_choice(other), cudakern_choice(plan)));
  EXPECT_STATUS(cudakern_choose(plan, "self_attention_composed; attention_plain"),
                CUDAKERN_UNSUPPORTED, "attention_plain is not among the projection variants");
  test_candidates(plan, other, "self_attention");
}

int main(void) {
  unsigned major, minor, patch;
  EXPECT(sscanf(cudakern_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
  EXPECT(cudakern_variant_at(0) && !cudakern_variant_at((size_t)-1));
  test_candidates(plan_gemm(&H100, BF16), plan_gemm(&H100, BF16), "matmul");
  test_candidates(plan_gemm(&A100, F16), plan_gemm(&A100, F16), "matmul");
  test_candidates(plan_trimul(), plan_trimul(), "trimul");
  test_the_first_choice_is_no_slow_one();
  test_the_default_follows_the_sizes(&H100);
  test_the_default_follows_the_sizes(&A100);
  test_a_tiny_product_needs_no_workspace(&H100);
  test_a_tiny_product_needs_no_workspace(&A100);
  test_a_gpu_gets_only_what_it_runs();
  test_a_bad_choice_changes_nothing();
  test_a_part_can_be_named();
  test_a_part_has_parts_of_its_own();
  return verdict();
}
