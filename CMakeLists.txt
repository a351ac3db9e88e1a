cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(torch_knn VERSION ${version} LANGUAGES CXX)

set(TORCH_KNN_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO to do so if possible")
option(TORCH_KNN_PYTHON "Also build the Python package's module" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "torch_knn needs GCC 11 or Clang 16, or later, got "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to another compiler.")
endif()

include(cmake/libtorch.cmake)
if(TORCH_KNN_FOUND_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torch_knn needs torch 2.11 or later, got ${TORCH_KNN_FOUND_TORCH_VERSION}")
endif()
include(cmake/cuda.cmake)

# Host files named cuda* belong to the CUDA build.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/ops/*.cpp csrc/support/*.cpp csrc/tuning/*.cpp
  csrc/kernels/cpu/*.cpp)
if(NOT with_cuda)
  list(FILTER sources EXCLUDE REGEX "/cuda[^/]*\\.cpp$")
endif()

add_library(torch_knn SHARED ${sources})
add_library(torch_knn::torch_knn ALIAS torch_knn)
target_include_directories(torch_knn
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:include>
  PRIVATE csrc)
target_compile_features(torch_knn PUBLIC cxx_std_20)
target_compile_definitions(torch_knn PRIVATE AT_PER_OPERATOR_HEADERS)
# A distance must have the same bits wherever it is computed, so the compiler may fuse nothing.
# The CPU filter and the joins of graphs only shortlist, and may. So may blocks of all pairs.
target_compile_options(torch_knn PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno
  -fno-trapping-math -fopenmp-simd)
set_source_files_properties(csrc/kernels/cpu/exact/score_tile.cpp csrc/kernels/cpu/graph/join.cpp
  csrc/kernels/cpu/distance/block_tile.cpp
   PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# Kernels include no torch header, and so skip this.
target_precompile_headers(torch_knn PRIVATE csrc/support/aten.h)
# Each of them also instantiates much the same templates, so the hosts of a folder are compiled as
# one file. Their private names must therefore differ.
set_target_properties(torch_knn PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR}/csrc ${source})
  if(path MATCHES "^(ops|support)/")
    string(REGEX REPLACE "^ops/(aggregate|gather|select|weights|sparse|kmeans)/" "ops/" path ${path})
    cmake_path(GET path PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  else()
    set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  endif()
endforeach()
target_link_libraries(torch_knn PUBLIC torch_knn::libtorch)
target_link_options(torch_knn PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
# A program that only loads a model uses no symbol of ours, and --as-needed would drop the library.
target_link_options(torch_knn INTERFACE
  "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:torch_knn::torch_knn>,--pop-state")

if(with_cuda)
  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/kernels/cuda/*.cu)
  add_library(cuda_kernels OBJECT ${kernel_sources})
  target_include_directories(cuda_kernels PRIVATE csrc)
  target_compile_options(cuda_kernels PRIVATE ${cuda_architecture_flags} -fmad=false)
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(torch_knn PRIVATE TORCH_KNN_WITH_CUDA)
  target_link_libraries(torch_knn PRIVATE cuda_kernels CUDA::cudart_static ${c10_cuda_library})
endif()

include(CMakePackageConfigHelpers)
set(package_directory share/cmake/torch_knn)
configure_file(cmake/torch_knnConfig.cmake.in torch_knnConfig.cmake @ONLY)
write_basic_package_version_file(torch_knnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS torch_knn EXPORT targets LIBRARY DESTINATION lib)
install(EXPORT targets NAMESPACE torch_knn:: FILE torch_knnTargets.cmake DESTINATION ${package_directory})
install(FILES cmake/libtorch.cmake ${PROJECT_BINARY_DIR}/torch_knnConfig.cmake
  ${PROJECT_BINARY_DIR}/torch_knnConfigVersion.cmake DESTINATION ${package_directory})
install(DIRECTORY csrc/include/ DESTINATION include)

if(TORCH_KNN_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(_C MODULE WITH_SOABI csrc/python/module.cpp)  # pybind11 comes with torch.
  target_link_libraries(_C PRIVATE torch_knn)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  set_target_properties(torch_knn PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
  # Python reads this before it loads the library.
  configure_file(cmake/build.json.in build.json @ONLY)
  install(TARGETS _C LIBRARY DESTINATION .)
  install(FILES ${PROJECT_BINARY_DIR}/build.json DESTINATION lib)
else()
  set_target_properties(torch_knn PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
