// A GEMM and a TriMul through libcudakern: describe, plan, tune, run.
#include <cuda_runtime_api.h>
#include <cudakern.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

void check(cudakern_status status) {
  if (status != CUDAKERN_OK) std::fprintf(stderr, "%s\n", cudakern_last_error()), std::exit(1);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) std::fprintf(stderr, "%s\n", cudaGetErrorString(status)), std::exit(1);
}

/// A contiguous float32 tensor of random values on GPU 0, with a copy on the host.
struct Tensor : DLTensor {
  std::vector<int64_t> sizes;
  std::vector<float> host;

  Tensor(std::initializer_list<int64_t> given) : DLTensor{}, sizes(given) {
    static std::mt19937 random;
    size_t count = 1;
    for (int64_t size : sizes) count *= size;
    while (host.size() < count) host.push_back(std::uniform_real_distribution(-.2f, .2f)(random));
    device = {kDLCUDA, 0}, dtype = {kDLFloat, 32, 1}, ndim = sizes.size(), shape = sizes.data();
    check(cudaMalloc(&data, 4 * count));
    check(cudaMemcpy(data, host.data(), 4 * count, cudaMemcpyHostToDevice));
  }
  Tensor(const Tensor&) = delete;
  ~Tensor() { cudaFree(data); }

  void fetch() { check(cudaMemcpy(host.data(), data, 4 * host.size(), cudaMemcpyDeviceToHost)); }
};

void tune_and_run(cudakern_plan* plan, const std::vector<const DLTensor*>& tensors) {
  cudaStream_t stream = nullptr;
  check(cudakern_tune(plan, tensors.data(), tensors.size(), /*seconds=*/0.5, stream));
  // Keep this text, and next time pass it to cudakern_choose() in place of tuning.
  std::printf("%s\n", cudakern_choice(plan));

  size_t bytes = cudakern_workspace_bytes(plan);
  void* workspace = nullptr;
  if (bytes) check(cudaMalloc(&workspace, bytes));
  check(cudakern_run(plan, tensors.data(), tensors.size(), workspace, bytes, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaFree(workspace));
  cudakern_destroy(plan);
}

int main() {
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || !gpus) {
    std::puts("This example needs a CUDA GPU.");
    return 1;
  }
  cudakern_plan* plan;

  const int m = 512, k = 2048, n = 1024;
  Tensor a{m, k}, b{k, n}, product{m, n};
  check(cudakern_plan_matmul(&plan, nullptr, &a, &b, &product, CUDAKERN_ALLOW_TF32));
  tune_and_run(plan, {&a, &b, &product});
  product.fetch();
  double sum = 0;
  for (int i = 0; i < k; ++i) sum += a.host[i] * b.host[i * n];
  std::printf("  product[0, 0] = %.3f, and on the host %.3f\n", product.host[0], sum);

  const int tokens = 128, c = 128, h = 128;
  Tensor x{tokens, tokens, c}, update{tokens, tokens, c};
  Tensor p_in{2 * h, c}, g_in{2 * h, c}, p_out{c, h}, g_out{c, c};
  std::vector<const DLTensor*> tensors(CUDAKERN_TRIMUL_TENSORS);  // no mask, biases or norm weights
  tensors[CUDAKERN_TRIMUL_X] = &x;
  tensors[CUDAKERN_TRIMUL_P_IN_WEIGHT] = &p_in;
  tensors[CUDAKERN_TRIMUL_G_IN_WEIGHT] = &g_in;
  tensors[CUDAKERN_TRIMUL_P_OUT_WEIGHT] = &p_out;
  tensors[CUDAKERN_TRIMUL_G_OUT_WEIGHT] = &g_out;
  tensors[CUDAKERN_TRIMUL_OUT] = &update;
  check(cudakern_plan_trimul(&plan, nullptr, tensors.data(), /*eps=*/1e-5, CUDAKERN_ALLOW_TF32));
  tune_and_run(plan, tensors);
  update.fetch();
  std::printf("  update[0, 0, 0] = %.3f\n", update.host[0]);
  return std::abs(product.host[0] - sum) < 0.01 && std::isfinite(update.host[0]) ? 0 : 1;
}
