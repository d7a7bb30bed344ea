cmake_minimum_required(VERSION 3.18)
project(kvskim_examples C)

if(NOT TARGET kvskim::kvskim)
  find_package(kvskim REQUIRED)
endif()
add_executable(paged_cache paged_cache.c)
target_link_libraries(paged_cache PRIVATE kvskim::kvskim m)
