cmake_minimum_required(VERSION 3.25)
project(examples LANGUAGES CXX)

find_package(torch_knn REQUIRED)

foreach(name classify embed retrieve run_package serve_index)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE torch_knn::torch_knn)
endforeach()
