// The module onnxd._engine, which is private to the package. onnxd/_engine.pyi declares it.
#include <nanobind/nanobind.h>

#include "engine/base/memory.h"
#include "engine/base/resources.h"
#include "engine/base/setting_names.h"
#include "python/binding/calls.h"
#include "python/binding/session.h"
#include "python/binding/values.h"

namespace onnxd::python {

// Defined in tests/support, and null in a build without the tests.
[[gnu::weak]] void BindForTests(nb::module_& module);

namespace {

std::string_view NameInPython(Setting setting) {
  switch (setting) {
    case Setting::kMemoryBudget:
      return "onnxd.set_memory_budget";
    case Setting::kMaxNodes:
      return "SessionOptions.max_nodes";
    case Setting::kMaxRank:
      return "SessionOptions.max_rank";
    case Setting::kMaxSubgraphDepth:
      return "SessionOptions.max_subgraph_depth";
    case Setting::kMaxFunctionDepth:
      return "SessionOptions.max_function_depth";
    case Setting::kMaxFoldingSeconds:
      return "SessionOptions.max_folding_seconds";
  }
  return "a limit";
}

void BindModule(nb::module_& module) {
  // A daemon thread keeps its session alive to the end, which is no leak.
  nb::set_leak_warnings(false);
  RenameSettings(NameInPython);
  WatchForks();
  BindValues(module);
  BindSession(module);
  module.attr("version") = ONNXD_VERSION;
  module.def("available_cpus", [] { return AvailableCpus(); });
  module.def("memory_budget", MemoryBudget);
  module.def("set_memory_budget", SetMemoryBudget);
  if (BindForTests != nullptr) BindForTests(module);
}

}  // namespace
}  // namespace onnxd::python

NB_MODULE(_engine, module) { onnxd::python::BindModule(module); }
