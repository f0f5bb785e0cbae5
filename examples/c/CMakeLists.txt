# cmake -S examples/c -B build/example -DCMAKE_PREFIX_PATH=<where cudakern is installed>
cmake_minimum_required(VERSION 3.20)
project(gemm_trimul LANGUAGES CXX)

find_package(cudakern REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(gemm_trimul gemm_trimul.cpp)
target_compile_features(gemm_trimul PRIVATE cxx_std_17)
target_link_libraries(gemm_trimul PRIVATE cudakern::cudakern CUDA::cudart_static)
