cmake_minimum_required(VERSION 3.25)
project(torch_knn_tests LANGUAGES CXX)

find_package(torch_knn REQUIRED)
enable_testing()

foreach(name api empty files registration)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE torch_knn::torch_knn)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
endforeach()

# Plans need neither torch nor the library.
set(csrc ${PROJECT_SOURCE_DIR}/../../csrc)
add_executable(plans plans.cpp ${csrc}/tuning/list_plan.cpp ${csrc}/tuning/pairwise_path.cpp
  ${csrc}/tuning/window_plan.cpp)
target_include_directories(plans PRIVATE ${csrc})
target_compile_features(plans PRIVATE cxx_std_20)

add_test(NAME plans COMMAND plans)
add_test(NAME empty COMMAND empty)
add_test(NAME files COMMAND files ${PROJECT_SOURCE_DIR}/../data ${PROJECT_BINARY_DIR}/saved)
add_test(NAME registration COMMAND registration)
add_test(NAME api_cpu COMMAND api cpu)
if(torch_knn_WITH_CUDA)
  add_test(NAME api_cuda COMMAND api cuda)
  set_tests_properties(api_cuda PROPERTIES SKIP_RETURN_CODE 77)
endif()
