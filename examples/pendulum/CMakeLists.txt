cmake_minimum_required(VERSION 3.18)
project(pendulum CXX)

set(POLICY_C "" CACHE PATH "A folder that `rebuild c` wrote. If given, libtorch is not needed.")

if(POLICY_C)
  add_subdirectory("${POLICY_C}" policy_c)

  add_executable(pendulum_c with_c.cpp)
  target_compile_features(pendulum_c PRIVATE cxx_std_17)
  target_link_libraries(pendulum_c PRIVATE rebuild::policy)
else()
  # The CPU build of the torch wheel holds libtorch. Configure with
  #   -DCMAKE_PREFIX_PATH="$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')"
  find_package(Torch REQUIRED)

  # From 2.14 on, libtorch's headers need C++20, and its CMake package does not pass that on.
  if(Torch_VERSION VERSION_GREATER_EQUAL 2.14)
    set(standard cxx_std_20)
  else()
    set(standard cxx_std_17)
  endif()

  foreach(runtime libtorch aoti)
    add_executable(pendulum_${runtime} with_${runtime}.cpp)
    target_compile_features(pendulum_${runtime} PRIVATE ${standard})
    target_link_libraries(pendulum_${runtime} PRIVATE ${TORCH_LIBRARIES})
  endforeach()
  # An old libtorch has no AOTInductor, so this one is built only when it is named with --target.
  set_target_properties(pendulum_aoti PROPERTIES EXCLUDE_FROM_ALL TRUE)
endif()
