# Defines kvskim_gpu_calls, the C side, and kvskim_gpu_kernels, which without nvcc only refuses.

add_library(kvskim_gpu_calls OBJECT src/api/cuda.c src/cuda/plan.c)
target_include_directories(kvskim_gpu_calls PUBLIC include src)

set(kvskim_kernel_sources cuda/attend.cu cuda/latent.cu cuda/merge.cu cuda/runtime.cu
  select/methods.cu select/moira.cu select/quest.cu select/skim.cu select/spans.cu
  select/vestige.cu)
list(TRANSFORM kvskim_kernel_sources PREPEND ${PROJECT_SOURCE_DIR}/src/)

if(KVSKIM_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12 QUIET)
  endif()
endif()

if(KVSKIM_CUDA AND CUDAToolkit_FOUND)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # The last also gets PTX, which later GPUs compile when they load it.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)
    if(DEFINED ENV{CUDAARCHS}) # CMake itself reads it only in a new folder
      set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
    elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # so the library loads where there is no toolkit or driver
  add_library(kvskim_gpu_kernels OBJECT ${kvskim_kernel_sources})
  set_target_properties(kvskim_gpu_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  # With these it needs no C++ runtime.
  target_compile_options(kvskim_gpu_kernels PRIVATE -Xcompiler=-fno-exceptions,-fno-threadsafe-statics)
  target_link_options(kvskim_gpu_kernels INTERFACE LINKER:--exclude-libs,ALL LINKER:--as-needed)
  set(kvskim_has_cuda ON)
else()
  add_library(kvskim_gpu_kernels OBJECT src/cuda/absent.c)
endif()
target_include_directories(kvskim_gpu_kernels PRIVATE include src)
