#include "python/binding/session.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/described_model.h"
#include "engine/runtime/request_check.h"
#include "python/binding/calls.h"
#include "python/binding/values.h"

namespace onnxd::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

Session LoadSession(const nb::bytes& source, bool is_path, int threads, const ModelLimits& limits,
                    bool rewrites, bool bf16, CallControl* control) {
  LoadOptions options = {.threads = PoolOf(threads),
                         .limits = limits,
                         .rewrites = rewrites,
                         .precision = bf16 ? Precision::kBFloat16 : Precision::kFloat32};
  const std::string_view bytes(source.c_str(), source.size());
  Session session = {.max_rank = limits.max_rank};
  CallEngine(control, [&](const RunControl& run) {
    options.control = run;
    session.loaded = LoadDescribed(is_path ? ImportSource{.path = std::string(bytes)}
                                           : ImportSource{.bytes = std::string(bytes)},
                                   options, session.description);
  });
  return session;
}

// Model::Run stops at a request's first fault. Returns all of them, or `first` if there is only it.
absl::Status WithEveryFault(const absl::Status& first, const Session& session, const Feed& feed,
                            const std::vector<std::string>& outputs) {
  const Model& model = session.model();
  std::vector<std::string> faults;
  const auto note = [&faults](const absl::Status& status) {
    if (!status.ok()) faults.emplace_back(status.message());
  };
  const SpecIndex input_index(model.inputs(), "input");
  absl::flat_hash_set<std::string_view> given;
  for (const auto& [name, value] : feed.values) {
    given.insert(name);
    const absl::StatusOr<int> index = input_index.Find(name);
    note(index.ok() ? CheckInput(model.inputs()[*index], value, session.max_rank) : index.status());
  }
  for (const ValueSpec& spec : model.inputs()) {
    if (!given.contains(spec.name)) note(CheckInput(spec, Value(), session.max_rank));
  }
  const SpecIndex output_index(model.outputs(), "output");
  for (const std::string& name : outputs) note(output_index.Find(name).status());
  return faults.size() > 1 ? absl::InvalidArgumentError(absl::StrJoin(faults, "\n")) : first;
}

// Returns None, and runs nothing, unless `inputs` is a dict of values that ReadPlain takes.
nb::object RunSession(const Session& session, nb::handle names, nb::handle inputs,
                      CallControl* control) {
  const Model& model = session.model();
  Feed feed;
  if (!nb::isinstance<nb::dict>(inputs) || !feed.Read(nb::borrow<nb::dict>(inputs))) {
    return nb::none();
  }
  RunOptions options = {.outputs = ReadNames(names), .threads = ThreadsOfRun()};
  absl::StatusOr<std::vector<NamedValue>> outputs = std::vector<NamedValue>();
  CallEngine(control, [&](const RunControl& run) {
    options.control = run;
    const absl::Status started = run.Check();
    outputs = started.ok() ? model.Run(feed.values, options) : started;
  });
  if (!outputs.ok()) RaiseIfError(WithEveryFault(outputs.status(), session, feed, options.outputs));
  return ToPython(*std::move(outputs));
}

nb::list SpecsToPython(const std::vector<ValueSpec>& specs) {
  nb::list list;
  for (const ValueSpec& spec : specs) {
    nb::dict fields;
    fields["name"] = Text(spec.name);
    fields["type"] = Text(spec.TypeString());
    fields["element_type"] = static_cast<int>(spec.dtype);
    fields["element_name"] = Text(DTypeName(spec.dtype));
    fields["is_sequence"] = spec.kind == ValueKind::kSequence;
    fields["optional"] = spec.optional;
    fields["has_default"] = spec.has_default;
    fields["class_labels"] = ToPython(spec.class_labels);
    list.append(fields);
  }
  return list;
}

nb::list NodeArgs(const std::vector<ValueDescription>& values) {
  nb::list list;
  for (const ValueDescription& value : values) {
    nb::list shape;
    for (const ValueDescription::Dimension& dim : value.shape) {
      if (const auto* size = std::get_if<int64_t>(&dim)) {
        shape.append(*size);
      } else if (const auto* name = std::get_if<std::string>(&dim)) {
        shape.append(Text(*name));
      } else {
        shape.append(nb::none());
      }
    }
    list.append(nb::make_tuple(Text(value.name), Text(value.type), shape));
  }
  return list;
}

nb::dict Metadata(const Session& session) {
  const ModelDescription& model = session.description;
  nb::dict custom;
  for (const auto& [key, value] : model.metadata) custom[Text(key)] = Text(value);
  nb::dict fields;
  fields["producer_name"] = Text(model.producer_name);
  fields["graph_name"] = Text(model.graph_name);
  fields["domain"] = Text(model.domain);
  fields["description"] = Text(model.doc_string);
  fields["graph_description"] = Text(model.graph_doc_string);
  fields["version"] = model.version;
  fields["custom_metadata_map"] = custom;
  return fields;
}

}  // namespace

const Model& Session::model() const {
  if (loaded.model == nullptr) RaiseIfError(absl::FailedPreconditionError("the model was refused"));
  return *loaded.model;
}

std::vector<std::string> ReadNames(nb::handle names) {
  std::vector<std::string> list;
  if (names.is_none()) return list;
  for (const nb::handle name : names) list.push_back(Utf8(name));
  return list;
}

nb::list FindingsToPython(const Report& report) {
  nb::list list;
  for (const Finding& finding : report.findings) {
    nb::dict fields;
    fields["severity"] = Text(SeverityName(finding.severity));
    fields["code"] = Text(finding.code);
    fields["place"] = Text(finding.place);
    fields["path"] = Text(finding.path);
    fields["message"] = Text(finding.message);
    fields["advice"] = Text(finding.advice);
    list.append(fields);
  }
  return list;
}

void BindSession(nb::module_& module) {
  nb::class_<ModelLimits>(module, "Limits")
      .def(nb::init<>())
      .def_rw("max_nodes", &ModelLimits::max_nodes)
      .def_rw("max_rank", &ModelLimits::max_rank)
      .def_rw("max_subgraph_depth", &ModelLimits::max_subgraph_depth)
      .def_rw("max_function_depth", &ModelLimits::max_function_depth)
      .def_rw("max_folded_bytes", &ModelLimits::max_folded_bytes)
      .def_rw("max_folding_seconds", &ModelLimits::max_folding_seconds);

  nb::class_<CallControl>(module, "Control")
      .def(nb::init<>())
      .def_rw("timeout", &CallControl::timeout)
      .def_prop_rw(
          "terminate", [](const CallControl& control) { return control.terminate; },
          &CallControl::SetTerminate);

  nb::class_<Session>(module, "Session")
      .def_static("load", LoadSession, "source"_a, "is_path"_a, "threads"_a, "limits"_a,
                  "rewrites"_a, "bf16"_a, "control"_a = nb::none())
      .def("run", RunSession, "names"_a.none(), "inputs"_a.none(), "control"_a.none())
      .def("is_loaded", [](const Session& self) { return self.loaded.model != nullptr; })
      .def("findings", [](const Session& self) { return FindingsToPython(self.loaded.report); })
      .def("input_specs",
           [](const Session& self) { return SpecsToPython(self.loaded.report.summary.inputs); })
      .def("output_specs",
           [](const Session& self) { return SpecsToPython(self.loaded.report.summary.outputs); })
      .def("inputs", [](const Session& self) { return NodeArgs(self.description.inputs); })
      .def("outputs", [](const Session& self) { return NodeArgs(self.description.outputs); })
      .def("overridable_initializers",
           [](const Session& self) { return NodeArgs(self.description.overridable_initializers); })
      .def("metadata", Metadata);
}

}  // namespace onnxd::python
