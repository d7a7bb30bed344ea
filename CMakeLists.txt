cmake_minimum_required(VERSION 3.18)
file(STRINGS include/kvskim.h version_line REGEX "#define KVS_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(kvskim VERSION ${version} DESCRIPTION "Attention that reads less of the KV cache" LANGUAGES C)

set(KVSKIM_LLAMA_SOURCE "" CACHE PATH "A llama.cpp tree, for the tests and the installed server")
set(KVSKIM_LLAMA_LIBRARIES "" CACHE PATH "The folder with that tree's shared libraries")
option(KVSKIM_CUDA "Build the GPU kernels, if nvcc 12 or later is found" ON)
option(KVSKIM_GPU_TESTS "Build only the GPU's tests, which need nothing else" OFF)
option(KVSKIM_TESTS "Build the tests, which need cmocka" OFF)
option(KVSKIM_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wstrict-prototypes;-fopenmp-simd>")
if(DEFINED ENV{KVSKIM_STRICT}) # from the environment, so that it reaches pip's build too
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>")
endif()
if(KVSKIM_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()
find_package(OpenMP COMPONENTS C)

# What the plug-in and the program share with the library. It uses only the public header.
add_library(kvskim_common STATIC src/common/record.c src/common/system.c src/common/window.c)
target_include_directories(kvskim_common PUBLIC include src)
target_compile_definitions(kvskim_common PRIVATE _GNU_SOURCE)

# The objects are a target of their own so that tests can reach past the public header.
file(GLOB sources CONFIGURE_DEPENDS src/*/*.c)
list(FILTER sources EXCLUDE REGEX "/src/((common|cuda)/[^/]*|api/cuda|kernels/(avx2|avx512|neon|dotprod))\\.c$")
add_library(kvskim_objects OBJECT ${sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(kvskim_objects PRIVATE src/kernels/avx2.c src/kernels/avx512.c)
  set_source_files_properties(src/kernels/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/kernels/avx512.c PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512vl;-mavx512dq;-mavx512vnni;-mfma;-mf16c")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(kvskim_objects PRIVATE src/kernels/neon.c src/kernels/dotprod.c)
  set_source_files_properties(src/kernels/dotprod.c PROPERTIES COMPILE_OPTIONS
    -march=armv8.2-a+dotprod)
endif()
# The address sanitizer watches these accesses anyway, and checking each twice more makes the
# unrolled kernels very slow to compile and to run.
if(KVSKIM_SANITIZE)
  set_property(SOURCE src/kernels/ref.c src/kernels/avx2.c src/kernels/avx512.c
    APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=alignment,null,object-size,pointer-overflow)
endif()
target_include_directories(kvskim_objects PUBLIC include src)
target_compile_definitions(kvskim_objects PRIVATE _POSIX_C_SOURCE=200809L)
target_link_libraries(kvskim_objects PUBLIC kvskim_common m $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)

include(cmake/cuda.cmake)

add_library(kvskim SHARED)
add_library(kvskim::kvskim ALIAS kvskim)
target_link_libraries(kvskim PRIVATE kvskim_objects kvskim_gpu_calls kvskim_gpu_kernels)
target_include_directories(kvskim INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
add_subdirectory(hosts/llama)
add_subdirectory(cli)
if(SKBUILD) # a wheel needs no headers, and can hold no links
  set_target_properties(kvskim PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS kvskim DESTINATION lib)
  # A system with no compiler may have no libgomp. The copy keeps its name, where auditwheel would
  # change it, so that the loader takes the one that PyTorch or llama.cpp has already brought.
  if(OpenMP_gomp_LIBRARY MATCHES "\\.so$")
    get_filename_component(gomp ${OpenMP_gomp_LIBRARY} REALPATH)
    install(FILES ${gomp} DESTINATION lib RENAME libgomp.so.1)
  endif()
  return()
endif()
set_target_properties(kvskim PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

# Always lib, never lib64: the program finds the plug-in at ../lib.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(kvskim-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/kvskim.pc.in kvskim.pc @ONLY)
install(TARGETS kvskim EXPORT kvskim DESTINATION lib)
install(EXPORT kvskim NAMESPACE kvskim:: FILE kvskim-config.cmake DESTINATION lib/cmake/kvskim)
install(FILES ${PROJECT_BINARY_DIR}/kvskim-config-version.cmake DESTINATION lib/cmake/kvskim)
install(FILES ${PROJECT_BINARY_DIR}/kvskim.pc DESTINATION lib/pkgconfig)
install(FILES include/kvskim.h include/kvskim_cuda.h include/kvskim_pack.h include/kvskim_weights.h
  DESTINATION include)

if(KVSKIM_TESTS)
  if(KVSKIM_LLAMA_SOURCE)
    add_library(llama_libraries INTERFACE)
    target_include_directories(llama_libraries SYSTEM INTERFACE
      ${KVSKIM_LLAMA_SOURCE}/include ${KVSKIM_LLAMA_SOURCE}/ggml/include)
    target_link_libraries(llama_libraries INTERFACE plugin_headers
      ${KVSKIM_LLAMA_LIBRARIES}/libllama.so ${KVSKIM_LLAMA_LIBRARIES}/libggml.so
      ${KVSKIM_LLAMA_LIBRARIES}/libggml-base.so)
    add_executable(time_cell bench/time_cell.c)
    target_include_directories(time_cell PRIVATE include src cli)
    target_include_directories(time_cell SYSTEM PRIVATE ${KVSKIM_LLAMA_SOURCE}/ggml/include)
    target_compile_definitions(time_cell PRIVATE _GNU_SOURCE)
    target_link_libraries(time_cell PRIVATE ${CMAKE_DL_LIBS} m OpenMP::OpenMP_C)
    add_executable(record_rows bench/record_rows.c)
    add_executable(bench_prefill bench/prefill.c)
    target_link_libraries(record_rows PRIVATE kvskim_exec llama_libraries)
    target_link_libraries(bench_prefill PRIVATE kvskim_bench llama_libraries)
  endif()
  enable_testing()
  add_subdirectory(tests)
endif()
if(KVSKIM_GPU_TESTS AND NOT KVSKIM_TESTS)
  add_subdirectory(tests/cuda)
endif()
