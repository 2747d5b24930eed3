# Finds what the build takes from Python packages: torch, CUTLASS and, if need be, the CUDA compiler.

# Sets `variable` to the folder of an installed package, without importing it. Empty if there is none.
function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(list(u.find_spec('${name}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(TORCH_DIR torch)
find_python_package(CUTLASS_DIR cutlass_library)
if(NOT TORCH_DIR OR NOT CUTLASS_DIR)
  message(FATAL_ERROR "The build needs the Python packages torch and nvidia-cutlass in ${Python_EXECUTABLE}")
endif()
set(CUTLASS_INCLUDE_DIR "${CUTLASS_DIR}/source/include")
file(STRINGS "${CUTLASS_INCLUDE_DIR}/cutlass/version.h" lines REGEX "#define CUTLASS_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers "." CUTLASS_VERSION)

# The compiler from NVIDIA's wheels is the one that the kernels are tested with, so it comes before a toolkit
# on the PATH. CUDACXX or CMAKE_CUDA_COMPILER chooses another.
find_python_package(WHEEL_CUDA_DIR nvidia.cu13)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX} AND EXISTS "${WHEEL_CUDA_DIR}/bin/nvcc")
  set(CMAKE_CUDA_COMPILER "${WHEEL_CUDA_DIR}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${WHEEL_CUDA_DIR}/lib\"")
endif()
