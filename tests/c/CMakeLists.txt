# The C library's tests. On its own, this folder builds them against an installed package.
cmake_minimum_required(VERSION 3.20)

if(NOT TARGET cudakern::cudakern)
  project(cudakern_tests LANGUAGES C CXX)
  find_package(cudakern REQUIRED)
  find_package(CUDAToolkit)
  enable_testing()
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
# Or the compiler would pass over faults in cudakern.h.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
get_filename_component(root ../.. ABSOLUTE)

function(add_program source)
  get_filename_component(name ${source} NAME_WE)
  add_executable(test_${name} ${source})
  target_link_libraries(test_${name} PRIVATE ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

add_library(expect STATIC expect.c)
target_link_libraries(expect PUBLIC cudakern::cudakern m)
target_compile_options(expect PUBLIC -Wall -Wextra -pedantic-errors)
foreach(source choosing.c extremes.c malformed.c misfit.c)
  add_program(${source} expect)
endforeach()
add_test(NAME symbols COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/symbols.sh
  $<TARGET_FILE:cudakern::cudakern> ${root}/cudakern/csrc/c/cudakern.h)

if(TARGET CUDA::cudart_static)
  set(CMAKE_NO_SYSTEM_FROM_IMPORTED OFF)
  add_library(arrays STATIC arrays.c layers.c)
  target_link_libraries(arrays PUBLIC expect CUDA::cudart_static)
  foreach(name products images trimul pairformer msa pointwise running)
    add_program(${name}.c arrays)
    set_tests_properties(${name} PROPERTIES LABELS gpu)
  endforeach()

  add_executable(gemm_trimul ${root}/examples/c/gemm_trimul.cpp)
  target_link_libraries(gemm_trimul PRIVATE cudakern::cudakern CUDA::cudart_static)
  add_test(NAME example COMMAND gemm_trimul)
  set_tests_properties(example PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "needs a CUDA GPU")
endif()

if(TARGET cudakern_library)
  # Installs into one folder, moves that, and runs the tests that need no toolkit against it.
  set(script [[
    rm -rf staged moved consumer && "$0" --install "$2" --prefix "$PWD/staged" && mv staged moved &&
    grep -q "Redistributions in binary form" moved/share/doc/cudakern/LICENSE.nvidia-cutlass.txt &&
    "$0" -S "$3" -B consumer -DCMAKE_PREFIX_PATH="$PWD/moved" \
      -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON &&
    "$0" --build consumer --target test_choosing &&
    "$1" --test-dir consumer --output-on-failure --no-tests=error -R "choosing|symbols"]])
  add_test(NAME installed COMMAND sh -c "${script}" ${CMAKE_COMMAND} ${CMAKE_CTEST_COMMAND}
    ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
endif()
