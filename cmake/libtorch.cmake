# Defines torch_knn::libtorch from the LibTorch or torch wheel on CMAKE_PREFIX_PATH (or in Torch_DIR).
# find_package(Torch) will not do: for a CUDA wheel it fails on a machine without the toolkit.

find_path(torch_config_directory TorchConfig.cmake
  HINTS ${Torch_DIR} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH PATHS ${torch_knn_sibling_torch}
  PATH_SUFFIXES share/cmake/Torch Torch NO_CACHE)
if(NOT torch_config_directory)
  message(FATAL_ERROR "LibTorch was not found. Add its folder, or the value of "
    "torch.utils.cmake_prefix_path, to CMAKE_PREFIX_PATH.")
endif()
get_filename_component(TORCH_KNN_TORCH_ROOT "${torch_config_directory}/../../.." ABSOLUTE)

file(STRINGS "${torch_config_directory}/TorchConfigVersion.cmake" torch_version_line
  REGEX "set\\(PACKAGE_VERSION \"")
string(REGEX MATCH "[0-9]+\\.[0-9]+" TORCH_KNN_FOUND_TORCH_VERSION "${torch_version_line}")

if(NOT TARGET torch_knn::libtorch)
  add_library(torch_knn::libtorch INTERFACE IMPORTED)
  target_include_directories(torch_knn::libtorch INTERFACE
    "${TORCH_KNN_TORCH_ROOT}/include" "${TORCH_KNN_TORCH_ROOT}/include/torch/csrc/api/include")
  target_link_libraries(torch_knn::libtorch INTERFACE
    "${TORCH_KNN_TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_KNN_TORCH_ROOT}/lib/libc10.so")
  # A program uses no symbol of these. libtorch brings in the GPU back end, and libtorch_knn,
  # which may lie anywhere, cannot find libc10_cuda by itself.
  file(GLOB indirect "${TORCH_KNN_TORCH_ROOT}/lib/libtorch.so" "${TORCH_KNN_TORCH_ROOT}/lib/libc10_cuda.so")
  list(JOIN indirect "," indirect)
  target_link_options(torch_knn::libtorch INTERFACE "LINKER:--push-state,--no-as-needed,${indirect},--pop-state")
endif()
