# One set of tests, built twice: over the kernels' source run on the CPU, and for a GPU.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

function(add_kernel_tests name)
  add_executable(${name} main.c batches.c device_scene.c exact.c latent.c refusals.c sparse.c
    ../numbers.c ../scene.c)
  target_include_directories(${name} PRIVATE .. ../../cli)
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE)
  target_link_libraries(${name} PRIVATE kvskim_objects kvskim_gpu_calls ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

if(kvskim_has_cuda)
  add_kernel_tests(test_gpu kvskim_gpu_kernels)
  target_include_directories(test_gpu SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
elseif(KVSKIM_GPU_TESTS)
  message(FATAL_ERROR "The GPU's tests need nvcc 12 or later on PATH")
endif()

# The shim switches stacks, which the address sanitizer cannot follow.
if(KVSKIM_TESTS AND NOT KVSKIM_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  enable_language(CXX)
  add_library(shimmed_kernels OBJECT ${kvskim_kernel_sources} shim/memory.cpp shim/threads.cpp)
  set_source_files_properties(${kvskim_kernel_sources} PROPERTIES LANGUAGE CXX)
  set_target_properties(shimmed_kernels PROPERTIES CXX_STANDARD 17)
  find_library(BOOST_CONTEXT_LIBRARY boost_context REQUIRED)
  target_link_libraries(shimmed_kernels PUBLIC ${BOOST_CONTEXT_LIBRARY})
  target_include_directories(shimmed_kernels PUBLIC shim PRIVATE ../../include ../../src)
  target_compile_options(shimmed_kernels PRIVATE -xc++ -O2 -Wall -Wextra -Wno-unknown-pragmas
    -fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
  add_kernel_tests(test_shimmed_gpu shimmed_kernels)
  target_compile_definitions(test_shimmed_gpu PRIVATE SHIMMED)

  # For the Python package's tests, where PyTorch has already loaded the real runtime.
  add_library(kvskim_shimmed SHARED)
  target_link_options(kvskim_shimmed PRIVATE LINKER:-Bsymbolic)
  target_link_libraries(kvskim_shimmed PRIVATE kvskim_objects kvskim_gpu_calls shimmed_kernels)
endif()
