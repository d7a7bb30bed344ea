find_library(CMOCKA_LIBRARY cmocka REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(test_scene STATIC numbers.c revealed.c scene.c scene_asserts.c stored.c)
target_include_directories(test_scene PUBLIC ../cli)
target_compile_definitions(test_scene PUBLIC _GNU_SOURCE)
target_link_libraries(test_scene PUBLIC kvskim_objects ${CMOCKA_LIBRARY})

foreach(name check_kernels test_api test_certify test_keep test_selection test_skim test_store
    test_vestige)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE test_scene)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

add_subdirectory(cuda)
add_subdirectory(../examples examples)
add_test(NAME paged_cache COMMAND paged_cache)
set_tests_properties(paged_cache PROPERTIES PASS_REGULAR_EXPRESSION
  "found 7.0, reading [0-9]% .*found 9.0, reading [0-9]% ")
add_test(NAME evicting_store COMMAND evicting_store)
set_tests_properties(evicting_store PROPERTIES PASS_REGULAR_EXPRESSION
  "read +4000 tokens: found 7.0, 2048 kB.*evicted +4000 tokens: found 7.0, 131 kB.*generated +9000 tokens: found 7.0, 1.. kB")

if(KVSKIM_LLAMA_SOURCE)
  add_executable(test_scoring test_scoring.c ../hosts/llama/oracle.c)
  target_link_libraries(test_scoring PRIVATE test_scene kvskim_commands)
  add_test(NAME test_scoring COMMAND test_scoring)

  # It needs models, so test_llama_cpp.py runs it.
  add_executable(test_cache_events test_cache_events.c)
  target_include_directories(test_cache_events PRIVATE ../cli)
  target_link_libraries(test_cache_events PRIVATE llama_libraries ${CMOCKA_LIBRARY} m)
endif()
