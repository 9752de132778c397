# $stamp, which replaces this file when it runs again.
# Use it with add_subdirectory(), then target_link_libraries(your_program PRIVATE rebuild::$name).

cmake_minimum_required(VERSION 3.13)
project(rebuild_$name LANGUAGES C)

add_library(rebuild_$name STATIC $name.c)
add_library(rebuild::$name ALIAS rebuild_$name)
target_include_directories(rebuild_$name PUBLIC "$${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(rebuild_$name PRIVATE c_std_99)
if(REBUILD_BATCH)
  # For ${name}_act_batch, set(REBUILD_BATCH ON) before add_subdirectory().
  target_compile_definitions(rebuild_$name PUBLIC REBUILD_BATCH)
endif()

if(UNIX)
  # So that it can go into a shared library, such as a ROS component.
  set_target_properties(rebuild_$name PROPERTIES POSITION_INDEPENDENT_CODE ON)
endif()
if(NOT MSVC)
  target_link_libraries(rebuild_$name PRIVATE m)
endif()
# $name.c refuses -ffast-math, which the rest of a project may still use.
if(MSVC)
  target_compile_options(rebuild_$name PRIVATE /fp:precise)
elseif(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  target_compile_options(rebuild_$name PRIVATE -fno-fast-math)
  if(CMAKE_C_COMPILER_ID MATCHES "Clang")
    # clang warns that one flag overrides another. The warning's name depends on the version.
    target_compile_options(rebuild_$name PRIVATE
      -Wno-unknown-warning-option -Wno-overriding-option -Wno-overriding-t-option -Wno-overriding-complex-range)
  endif()
endif()
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang" AND NOT CMAKE_C_FLAGS MATCHES "(^| )-O")
  # With no build type CMake does not optimise, and the policy would be many times slower.
  target_compile_options(rebuild_$name PRIVATE $$<$$<CONFIG:>:-O2>)
endif()
