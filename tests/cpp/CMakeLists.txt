cmake_minimum_required(VERSION 3.25)
project(torch_knn_tests LANGUAGES CXX)

find_package(torch_knn REQUIRED)
enable_testing()

foreach(name api empty registration)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE torch_knn::torch_knn)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
endforeach()

add_test(NAME empty COMMAND empty)
add_test(NAME registration COMMAND registration)
add_test(NAME api_cpu COMMAND api cpu)
if(torch_knn_WITH_CUDA)
  add_test(NAME api_cuda COMMAND api cuda)
  set_tests_properties(api_cuda PROPERTIES SKIP_RETURN_CODE 77)
endif()
