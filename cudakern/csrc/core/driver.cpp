#include "core/driver.hpp"

namespace cudakern {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so the next call starts clean
  std::string message = std::string(action) + " failed: " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    message += ". cudakern was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
               ": update the driver, or rebuild with CUDA_HOME set to an older toolkit";
  }
  throw CudaError(message);
}

void* driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found), name);
#endif
  if (!function) throw CudaError(std::string("the driver has no ") + name + "; update it");
  return function;
}

Device query_device(int ordinal) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  int kilohertz;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal),
        "cudaDeviceGetAttribute");
  return {properties.name,
          properties.major * 10 + properties.minor,
          properties.multiProcessorCount,
          static_cast<int>(properties.sharedMemPerBlockOptin),
          properties.l2CacheSize,
          int64_t{kilohertz} * 1000 * 2 * properties.memoryBusWidth / 8,  // two transfers a clock
          ordinal};
}

namespace {

struct ContextFunctions {
  decltype(&cuCtxGetCurrent) get = CUDAKERN_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set = CUDAKERN_DRIVER_FUNCTION(cuCtxSetCurrent);
};

const ContextFunctions& context_functions() {
  static const ContextFunctions functions;
  return functions;
}

}  // namespace

// The context is restored, not the ordinal: cudaSetDevice(0) on a thread that had no context would
// create one on GPU 0, and take memory from whoever owns that card.
DeviceScope::DeviceScope(int ordinal) {
  context_functions().get(&previous_);
  check(cudaSetDevice(ordinal), "cudaSetDevice");
}

DeviceScope::~DeviceScope() { context_functions().set(previous_); }

void Entry::launch(const LaunchShape& shape, const void* params, const Call& call) const {
  uint64_t bit = call.ordinal < 64 ? uint64_t{1} << call.ordinal : 0;
  if (!(configured_devices_.load() & bit)) {
    if (shared_bytes_) {
      check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shared_bytes_),
            "raising the shared-memory limit");
    }
    // Code for an older GPU has no wait in it, even where it runs on a newer one.
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, function_), "cudaFuncGetAttributes");
    if (compiled.ptxVersion >= 90) overlapping_devices_ |= bit;
    configured_devices_ |= bit;
  }

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shared_bytes_;
  config.stream = call.stream;
  config.attrs = attributes;
  if (shape.cluster_size > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {shape.cluster_size, 1, 1};
  }
  if (shape.overlaps_previous && overlapping_devices_.load() & bit) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, function_, arguments), "the launch");
}

}  // namespace cudakern
