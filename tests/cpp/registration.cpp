// Like a program that only loads a model, this uses no symbol of the library, yet needs its
// operators.

#include <ATen/core/dispatch/Dispatcher.h>

int main() {  // NOLINT(bugprone-exception-escape)
  return c10::Dispatcher::singleton().findSchema({"torch_knn::knn", ""}).has_value() ? 0 : 1;
}
