// What the dispatcher cannot carry. No operator lives here.

#include <pybind11/pybind11.h>
#include <torch_knn/diagnostics.h>
#include <torch_knn/progress.h>

#include <utility>

namespace {

namespace py = pybind11;

unsigned long main_thread = 0;

// Python handles signals on its main thread alone, so no other need wait for the interpreter.
void raise_pending_signal() {
  if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire interpreter;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void issue_warning(const char* message) {
  const py::gil_scoped_acquire interpreter;
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) != 0) throw py::error_already_set();
}

py::object call_observed(const py::function& observer, const py::function& work) {
  struct Restore {
    torch_knn::ProgressObserver previous;
    ~Restore() { torch_knn::observe_progress(std::move(previous)); }
  };
  const Restore restore{
      torch_knn::observe_progress([&](std::string_view stage, int64_t done, int64_t total) {
        const py::gil_scoped_acquire interpreter;
        observer(stage, done, total);
      })};
  return work();
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  namespace diagnostics = torch_knn::diagnostics;
  module.def("force_path", &diagnostics::force_path);
  module.def("last_search", [] {
    const diagnostics::SearchRecord record = diagnostics::last_search();
    return py::make_tuple(record.path, record.redone_queries, record.skipped_share);
  });
  module.def("planned_path", &diagnostics::planned_path);
  module.def("pose_as", &diagnostics::pose_as);
  module.def("call_observed", &call_observed);

  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  torch_knn::set_interrupt_check(&raise_pending_signal);
  torch_knn::set_warning_handler(&issue_warning);
}
