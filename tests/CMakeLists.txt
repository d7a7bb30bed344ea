find_library(CMOCKA_LIBRARY cmocka REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(test_scene STATIC
  conversation.c mutate.c numbers.c packed.c released_layout.c revealed.c scene.c scene_asserts.c
  stored.c tiers.c unrounded.c weights.c)
target_include_directories(test_scene PUBLIC ../cli)
target_compile_definitions(test_scene PUBLIC _GNU_SOURCE)
target_link_libraries(test_scene PUBLIC kvskim_objects ${CMOCKA_LIBRARY})

foreach(name check_kernels check_weights fuzz_export fuzz_policy fuzz_store test_api test_auto
    test_certify test_faults test_integer test_keep
    test_million test_model test_pack test_pack_store test_scaling test_selection test_skim
    test_slot_map test_store test_threads test_toy_selector test_vestige)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE test_scene)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
foreach(call close madvise mkostemp mmap msync munmap newlocale posix_fadvise posix_fallocate)
  target_link_options(test_faults PRIVATE LINKER:--wrap=${call})
endforeach()
target_link_options(fuzz_store PRIVATE LINKER:--wrap=msync,--wrap=posix_fadvise)
find_package(Threads REQUIRED)
target_link_libraries(test_threads PRIVATE Threads::Threads)

# One more file and one more line in the table. The linker then leaves out the library's own table.
file(READ ../src/api/presets.h presets)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../src/api/presets.h)
file(CONFIGURE OUTPUT toy/api/presets.h CONTENT "${presets}SELECTS(toy, 0, .gamma = 0)\n" @ONLY)
target_include_directories(test_toy_selector BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/toy)
target_sources(test_toy_selector PRIVATE toy_selector.c ../src/api/policy.c)

add_subdirectory(cuda)

# Here the examples see the released header. test_setup.py builds them with the current one.
add_subdirectory(../examples examples)
target_include_directories(paged_cache BEFORE PRIVATE released)
target_include_directories(evicting_store BEFORE PRIVATE released)
add_test(NAME paged_cache COMMAND paged_cache)
set_tests_properties(paged_cache PROPERTIES PASS_REGULAR_EXPRESSION
  "found 7.0, reading [0-9]% .*found 9.0, reading [0-9]% ")
add_test(NAME evicting_store COMMAND evicting_store)
set_tests_properties(evicting_store PROPERTIES PASS_REGULAR_EXPRESSION
  "read +4000 tokens: found 7.0, 2048 kB.*evicted +4000 tokens: found 7.0, 131 kB.*generated +9000 tokens: found 7.0, 1.. kB")

if(KVSKIM_LLAMA_SOURCE)
  # These need models, so pytest runs them.
  foreach(name compare_with_stock memory_calls test_cache_events test_products)
    add_executable(${name} ${name}.c)
    target_include_directories(${name} PRIVATE ../cli)
    target_link_libraries(${name} PRIVATE llama_libraries kvskim_common ${CMOCKA_LIBRARY} m)
  endforeach()
  target_sources(test_cache_events PRIVATE moved_rows.c scenario.c)
  set_target_properties(test_cache_events PROPERTIES ENABLE_EXPORTS ON)
  target_link_libraries(test_cache_events PRIVATE ${CMAKE_DL_LIBS})
endif()
