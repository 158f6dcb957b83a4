// What tests/support/engine.py needs of the engine beyond the Python package.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "engine/base/memory.h"
#include "engine/inspect.h"
#include "python/binding/calls.h"
#include "python/binding/session.h"
#include "python/binding/values.h"
#include "tests/support/testing_module.h"

namespace onnxd::python {
namespace {

nb::dict Summary(const Session& session) {
  const ModelSummary& summary = session.loaded.report.summary;
  nb::dict fields;
  fields["verdict"] = Text(VerdictName(session.loaded.report.verdict()));
  fields["rows_independent"] = summary.batching.rows_independent;
  fields["batching_obstacle"] = Text(summary.batching.obstacle);
  fields["packs_tokens"] = summary.batching.packs_tokens;
  fields["parameters"] = summary.parameters;
  fields["flops"] = summary.flops;
  return fields;
}

// Model::RunTogether, or Model::Run of the one request. Returns all the requests' outputs in one
// list, and the profile's steps.
nb::tuple RunRequests(const Session& session, nb::handle names, const nb::list& requests,
                      bool together, bool profiles, CallControl* control) {
  const Model& model = session.model();
  std::vector<Feed> feeds(requests.size());
  std::vector<std::span<const NamedValue>> inputs;
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (!feeds[i].Read(nb::cast<nb::dict>(requests[i]))) throw nb::type_error("not plain arrays");
    inputs.emplace_back(feeds[i].values);
  }
  Profile profile;
  RunOptions options = {.outputs = ReadNames(names), .profile = profiles ? &profile : nullptr};
  absl::StatusOr<std::vector<std::vector<NamedValue>>> results;
  CallEngine(control, [&](const RunControl& run) {
    options.control = run;
    // The base class's RunTogether calls Run for each request.
    results =
        together ? model.RunTogether(inputs, options) : model.Model::RunTogether(inputs, options);
  });
  nb::list outputs;
  for (auto& result : ValueOrRaise(std::move(results))) outputs.extend(ToPython(std::move(result)));
  return nb::make_tuple(outputs, ProfileToPython(profile));
}

HeldValue ParseTensor(const nb::bytes& proto) {
  return {ValueOrRaise(ParseTensorProto({proto.c_str(), proto.size()})).value};
}

nb::list Operators() {
  nb::list list;
  for (const OperatorSupport& op : SupportedOperators()) {
    list.append(nb::make_tuple(op.domain, op.name, op.versions, op.types.ToString(), op.note));
  }
  return list;
}

}  // namespace

nb::list ProfileToPython(const Profile& profile) {
  nb::list steps;
  for (const StepProfile& step : profile) {
    steps.append(nb::make_tuple(Text(step.op_type), Text(step.place), step.output, step.seconds,
                                step.flops, step.rewrites));
  }
  return steps;
}

void BindForTests(nb::module_& module) {
  nb::module_ testing = module.def_submodule("testing");
  testing.def("summary", Summary);
  testing.def("run", RunRequests);
  testing.def("parse_tensor", ParseTensor);
  testing.def("operators", Operators);
  testing.def("memory_in_use", MemoryInUse);
  BindDecoder(testing);
}

}  // namespace onnxd::python
