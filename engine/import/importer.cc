#include "engine/import/importer.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/graph/operator_registry.h"
#include "engine/import/declarations.h"
#include "engine/import/file/model_file.h"
#include "engine/import/graph_import.h"
#include "engine/import/nodes/float64_repairs.h"
#include "engine/import/nodes/functions.h"
#include "engine/import/nodes/node_repairs.h"
#include "engine/import/places.h"
#include "engine/import/proto_walk.h"
#include "engine/import/tensors/type_protos.h"

namespace onnxd {
namespace {

// The newest file format that the importer knows.
constexpr int64_t kMaxIrVersion = 14;

constexpr int64_t kOpsetOfRepairs = 13;

// The model's header and its main graph, whose inputs and outputs are what clients see.
class ModelImport {
 public:
  ModelImport(onnx::ModelProto& proto, const std::string& path, FileSnapshot& files,
              UnreadWeights unread, const ImportOptions& options, FindingLog& log,
              ImportedModel& result)
      : proto_(proto),
        options_(options),
        log_(log),
        result_(result),
        summary_(result.report.summary),
        state_{.limits = options.limits,
               .log = log,
               .decoder = {path, files, options.limits, log, std::move(unread)},
               .folding = FoldingBudget(options.limits, options.control),
               .control = options.control,
               .summary = summary_,
               .saves_model = options.repaired != nullptr},
        scope_(draft_, opsets_, nullptr) {}

  void Run() {
    ReadHeader();
    IndexFunctions(state_, proto_, opsets_);
    onnx::GraphProto& graph = *proto_.mutable_graph();
    state_.repairs_float64 = AllowsFloat64Repairs(graph);
    const bool lends_opset = state_.repairs_float64 && LendDefaultOpset();
    ImportConstants(state_, scope_, graph, place_);
    DropRepeats(*graph.mutable_input(), "input");
    for (int i = 0; i < graph.input_size(); ++i) ImportInput(*graph.mutable_input(i), i);
    first_inner_symbol_ = draft_.graph.next_symbol;
    ImportNodes(state_, scope_, *graph.mutable_node(), place_);
    ImportOutputs(state_, scope_, graph, place_);
    DescribeOutputs();
    if (lends_opset && state_.new_names > 0) ImportDefaultOpset();
    if (graph.output().empty())
      log_.Error("graph-no-outputs", {"graph", "graph"}, "it has no outputs");
    result_.graph = std::move(draft_.graph);
    result_.graph.RemoveUnused();
  }

 private:
  void ReadHeader() {
    summary_.producer = Printable(absl::StripAsciiWhitespace(absl::StrCat(
        proto_.producer_name().substr(0, 200), " ", proto_.producer_version().substr(0, 100))));
    summary_.ir_version = proto_.ir_version();
    if (proto_.ir_version() < 1 || proto_.ir_version() > kMaxIrVersion) {
      log_.Warn(
          "ir-version-unknown", {"ir_version", "ir_version"},
          absl::StrCat("it must be from 1 to ", kMaxIrVersion, ", but is ", proto_.ir_version()),
          "The model is read as far as it uses what those versions define");
      // The oldest IR version that has functions with overloads, and that every current runtime
      // reads.
      proto_.set_ir_version(10);
    }
    opsets_ = ReadOpsets(*proto_.mutable_opset_import(), {}, log_);
    // Opsets came with IR 3.
    if (proto_.ir_version() < 3) opsets_.try_emplace("", 1);
    for (const auto& [domain, version] : opsets_) {
      summary_.opsets[Printable(DomainName(domain).substr(0, 100))] = version;
    }
    // There is only one opset to choose from, and the tools that write these often forget it.
    opsets_.try_emplace(std::string(kMicrosoftDomain), 1);
    WalkModel(proto_, {.node = [this](const onnx::NodeProto& node) {
                const std::string_view domain = CanonicalDomain(node.domain());
                const std::string name =
                    absl::StrCat(domain, domain.empty() ? "" : ".", node.op_type());
                ++summary_.operators[Printable(name.substr(0, 200))];
              }});
  }

  // A model of ai.onnx.ml nodes alone may import no default opset, or opset 1, but its repairs add
  // Cast nodes. True if an opset has been chosen for those.
  bool LendDefaultOpset() {
    const auto is_default = [](const auto& entry) { return !absl::StrContains(entry.first, '.'); };
    if (CanAddCast(scope_) || std::ranges::any_of(summary_.operators, is_default)) return false;
    opsets_[""] = kOpsetOfRepairs;
    return true;
  }

  void ImportDefaultOpset() {
    auto& imports = *proto_.mutable_opset_import();
    const auto found = std::ranges::find_if(
        imports, [](const auto& opset) { return CanonicalDomain(opset.domain()).empty(); });
    (found != imports.end() ? *found : *imports.Add()).set_version(kOpsetOfRepairs);
  }

  Place PlaceOf(std::string_view field, const onnx::ValueInfoProto& value, int index) const {
    return ValuePlace(place_, field, value.name(), index);
  }

  // Returns the indices that the kept entries had.
  std::vector<int> DropRepeats(google::protobuf::RepeatedPtrField<onnx::ValueInfoProto>& values,
                               std::string_view field) {
    absl::flat_hash_map<std::string, int> positions;
    std::vector<int> kept;
    for (int i = 0; i < values.size(); ++i) {
      const auto [earlier, is_new] = positions.try_emplace(values[i].name(), kept.size());
      if (is_new) {
        values.SwapElements(earlier->second, i);
        kept.push_back(i);
      } else if (field == "output" || values[earlier->second].type().SerializeAsString() ==
                                          values[i].type().SerializeAsString()) {
        log_.Warn("declaration-repeated", PlaceOf(field, values[i], i), "it is listed twice",
                  "One is kept");
      } else {
        log_.Error("value-defined-twice", PlaceOf(field, values[i], i),
                   "it is listed twice, with different types");
        // Swap, so that one large type is not compared repeatedly.
        values.SwapElements(earlier->second, i);
      }
    }
    values.DeleteSubrange(static_cast<int>(kept.size()),
                          values.size() - static_cast<int>(kept.size()));
    return kept;
  }

  ValueId AddInput(ValueSpec spec, const ValueInfo& info, Tensor fallback = {}) {
    result_.feeds.push_back({static_cast<int>(summary_.inputs.size()), std::move(fallback)});
    summary_.inputs.push_back(std::move(spec));
    // Each dynamic dimension gets its own symbol: dimensions of one name often differ in requests.
    return draft_.AddInputLike(info);
  }

  void ImportInput(onnx::ValueInfoProto& input, int index) {
    const Place place = PlaceOf("input", input, index);
    if (scope_.Defines(input.name())) return ImportDefault(input, place);
    if (input.type().has_map_type()) return ImportMap(input, place);
    absl::StatusOr<ValueInfo> info = ReadDeclaredType(input, place, log_);
    if (info.ok() && input.name().empty()) info = Invalid("it has no name");
    if (info.ok() && !CheckElementCount(info->shape).ok()) info = CheckElementCount(info->shape);
    if (!info.ok()) {
      log_.Fail("input-type-invalid", place, info.status());
    } else if (CheckRank("it", info->rank(), options_.limits, place, log_)) {
      return scope_.Define(input.name(), AddInput(MakeSpec(input, *info), *info));
    }
    scope_.DefineInvalid(input.name());
  }

  // From IR 4, an input that is also an initializer may be left out or overridden. Before, every
  // initializer had to be listed as an input.
  void ImportDefault(onnx::ValueInfoProto& input, const Place& place) {
    const ValueInfo constant = draft_.graph.values[scope_.Find(input.name()).value_or(kNoValue)];
    if (IsInvalid(constant)) return;
    CheckDeclaration(input, constant, false, place, log_);
    if (proto_.ir_version() < 4) return;
    ValueInfo info = ReadType(input.type()).value_or(constant.WithoutContent());
    if (!CheckElementCount(info.shape).ok()) info = constant.WithoutContent();
    info.optional = false;
    ValueSpec spec = MakeSpec(input, info);
    spec.optional = spec.has_default = true;
    if (options_.defaults_are_inputs) {
      scope_.Define(input.name(), AddInput(std::move(spec), info, constant.constant));
    } else {
      summary_.inputs.push_back(std::move(spec));
    }
  }

  // The protocols have no maps, so a map comes as two tensors: NAME.keys and NAME.values.
  void ImportMap(const onnx::ValueInfoProto& input, const Place& place) {
    const std::optional<DType> key_type = DTypeFromOnnx(input.type().map_type().key_type());
    const absl::StatusOr<ValueInfo> value_type = ReadType(input.type().map_type().value_type());
    if (!key_type || !value_type.ok() || !value_type->is_tensor()) {
      log_.Error("unsupported-type", place, "a map must have plain keys and values");
      return scope_.DefineInvalid(input.name());
    }
    const auto add_half = [&](std::string_view suffix, DType type) {
      const ValueInfo info = ValueInfo::Of(type, Shape{kUnknown});
      ValueSpec spec = MakeSpec(input, info);
      spec.name += suffix;
      return AddInput(std::move(spec), info);
    };
    const ValueId keys = add_half(".keys", *key_type);
    const ValueId values = add_half(".values", value_type->dtype);
    draft_.map_values[keys] = values;
    scope_.Define(input.name(), keys);
  }

  void DescribeOutputs() {
    std::vector<ValueId> outputs;
    for (const int index : DropRepeats(*proto_.mutable_graph()->mutable_output(), "output")) {
      const onnx::ValueInfoProto& output = proto_.graph().output(static_cast<int>(outputs.size()));
      const ValueId id = outputs.emplace_back(draft_.graph.outputs[index]);
      ValueSpec& spec = summary_.outputs.emplace_back(
          MakeSpec(output, BestKnown(output, draft_.graph.values[id])));
      if (const auto labels = draft_.class_labels.find(id); labels != draft_.class_labels.end()) {
        spec.class_labels = labels->second;
      }
      if (IsInvalid(draft_.graph.values[id]) && !log_.refused()) {
        log_.Error("load-failed", PlaceOf("output", output, index), "its type cannot be told");
      }
      if (draft_.map_values.contains(id)) {
        log_.Error("unsupported-type", PlaceOf("output", output, index),
                   "a map cannot be returned");
      }
    }
    draft_.graph.outputs = std::move(outputs);
  }

  // What was inferred, filled in from the declaration. A size that follows a dynamic input
  // dimension stays dynamic, whatever number the model was traced with.
  ValueInfo BestKnown(const onnx::ValueInfoProto& output, const ValueInfo& inferred) const {
    ValueInfo info = inferred.WithoutContent();
    const absl::StatusOr<ValueInfo> declared = ReadType(output.type());
    if (!declared.ok()) return info;
    if (IsInvalid(info) || (!info.has_rank && declared->rank() > 0)) return *declared;
    for (int axis = 0; declared->rank() == info.rank() && axis < info.rank(); ++axis) {
      if (info.dim(axis) <= first_inner_symbol_) info.shape[axis] = declared->dim(axis);
    }
    return info;
  }

  onnx::ModelProto& proto_;
  const ImportOptions& options_;
  FindingLog& log_;
  ImportedModel& result_;
  ModelSummary& summary_;
  ImportState state_;
  const Place place_ = {"", "graph"};
  Opsets opsets_;
  GraphDraft draft_;
  Scope scope_;
  int64_t first_inner_symbol_ = 0;
};

bool ListsInitializerAsInput(const onnx::GraphProto& graph) {
  absl::flat_hash_set<std::string_view> inputs;
  for (const onnx::ValueInfoProto& input : graph.input()) inputs.insert(input.name());
  const auto is_input = [&inputs](const onnx::TensorProto& tensor) {
    return inputs.contains(tensor.name());
  };
  return std::ranges::any_of(graph.initializer(), is_input) ||
         std::ranges::any_of(graph.sparse_initializer(), is_input,
                             &onnx::SparseTensorProto::values);
}

bool ReadWithoutWeights(const std::string& path, onnx::ModelProto& proto) {
  FindingLog log;
  FileSnapshot unrecorded;
  unrecorded.Discard();
  UnreadWeights unread;
  return ReadModel(path, unrecorded, proto, log, &unread);
}

}  // namespace

ImportedModel Import(const ImportSource& source, const ImportOptions& options) {
  ImportedModel result;
  FindingLog log;
  onnx::ModelProto proto;
  FileSnapshot unrecorded;
  unrecorded.Discard();
  FileSnapshot& files = options.files != nullptr ? *options.files : unrecorded;
  files.set_control(options.control);
  UnreadWeights unread;
  if (source.bytes
          ? ParseModel(*source.bytes, proto, log)
          : ReadModel(source.path, files, proto, log, options.repaired ? nullptr : &unread)) {
    if (!options.keep_files && !ListsInitializerAsInput(proto.graph())) files.Discard();
    ModelImport(proto, source.path, files, std::move(unread), options, log, result).Run();
  }
  if (options.repaired != nullptr && !log.refused()) *options.repaired = proto.SerializeAsString();
  if (options.description != nullptr && !log.refused()) {
    *options.description = DescribeModel(proto, result);
  }
  result.report.findings = log.Take();
  return result;
}

std::vector<std::string> ListInputNames(const std::string& path) {
  onnx::ModelProto proto;
  if (!ReadWithoutWeights(path, proto)) return {};
  std::vector<std::string> names;
  for (const onnx::ValueInfoProto& input : proto.graph().input()) names.push_back(input.name());
  return names;
}

std::vector<std::string> ListExternalFiles(const std::string& path) {
  onnx::ModelProto proto;
  if (!ReadWithoutWeights(path, proto)) return {};
  std::set<std::string> files;
  const auto note = [&files](const onnx::TensorProto& tensor) {
    if (std::optional<std::string> location = ExternalLocation(tensor)) files.insert(*location);
  };
  WalkModel(proto, {.tensor = [&](auto&, onnx::TensorProto& tensor, auto&) { note(tensor); },
                    .sparse_tensor =
                        [&](auto&, onnx::SparseTensorProto& tensor, auto&) {
                          note(tensor.values());
                          note(tensor.indices());
                        }});
  return {files.begin(), files.end()};
}

}  // namespace onnxd
