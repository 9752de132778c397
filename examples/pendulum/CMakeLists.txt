cmake_minimum_required(VERSION 3.18)
project(pendulum CXX)

set(POLICY_C "" CACHE PATH "A folder that `rebuild c` wrote. If given, libtorch is not needed.")

if(POLICY_C)
  add_subdirectory("${POLICY_C}" policy_c)

  add_executable(pendulum_c with_c.cpp)
  target_compile_features(pendulum_c PRIVATE cxx_std_17)
  target_link_libraries(pendulum_c PRIVATE rebuild::policy)
else()
  # The torch wheel holds libtorch. Configure with
  #   -DCMAKE_PREFIX_PATH="$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')"
  find_package(Torch REQUIRED)

  add_executable(pendulum_libtorch with_libtorch.cpp)
  target_compile_features(pendulum_libtorch PRIVATE cxx_std_17)
  target_link_libraries(pendulum_libtorch PRIVATE ${TORCH_LIBRARIES})
endif()
