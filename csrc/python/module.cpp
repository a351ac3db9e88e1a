// What the dispatcher cannot carry. No operator lives here.

#include <pybind11/pybind11.h>
#include <torch_knn/diagnostics.h>

PYBIND11_MODULE(_C, module) {
  namespace diagnostics = torch_knn::diagnostics;
  module.def("force_path", &diagnostics::force_path);
  module.def("last_search", [] {
    const diagnostics::SearchRecord record = diagnostics::last_search();
    return pybind11::make_tuple(record.path, record.redone_queries);
  });
}
