cmake_minimum_required(VERSION 3.18)
project(biped CXX)

set(POLICY_C "" CACHE PATH "The folder that `rebuild c` wrote.")
if(NOT POLICY_C)
  message(FATAL_ERROR "Pass the folder that `rebuild c` wrote, as in -DPOLICY_C=$PWD/policy_c")
endif()
add_subdirectory("${POLICY_C}" policy_c)

# MuJoCo's Python wheel holds its headers and its library.
find_program(PYTHON NAMES python3 python REQUIRED)
execute_process(
  COMMAND "${PYTHON}" -c "import mujoco, os; print(os.path.dirname(mujoco.__file__), end='')"
  OUTPUT_VARIABLE mujoco)
file(GLOB library "${mujoco}/libmujoco.*")
if(NOT mujoco OR NOT library)
  message(FATAL_ERROR "${PYTHON} has no MuJoCo. Activate the environment with the extra `mujoco`.")
endif()

add_executable(walk walk.cpp)
target_compile_features(walk PRIVATE cxx_std_17)
target_include_directories(walk SYSTEM PRIVATE "${mujoco}/include")
target_link_libraries(walk PRIVATE rebuild::policy "${library}")
