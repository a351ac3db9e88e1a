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
  # --as-needed must drop none of these: libtorch brings in the GPU back end, and libtorch_knn, which
  # may lie anywhere, cannot find the others by itself.
  set(torch_libraries torch torch_cpu c10 c10_cuda)
  list(TRANSFORM torch_libraries REPLACE ".+" "${TORCH_KNN_TORCH_ROOT}/lib/lib\\0.so")
  file(GLOB torch_libraries ${torch_libraries})
  list(JOIN torch_libraries "," torch_libraries)
  target_link_options(torch_knn::libtorch INTERFACE
    "LINKER:--push-state,--no-as-needed,${torch_libraries},--pop-state")
endif()
