#include "server/config/config_file.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "model_config.pb.h"
#include "server/config/pipeline_config.h"
#include "server/store/files.h"
#include "server/store/names.h"

namespace onnxd {
namespace {

namespace pb = google::protobuf;

constexpr int kMaxNesting = 32;
constexpr int kMaxSyntaxErrors = 20;

// Indexed by the values of inference::DataType.
constexpr std::array kConfigTypes = {
    DType::kUndefined, DType::kBool,    DType::kUint8,   DType::kUint16, DType::kUint32,
    DType::kUint64,    DType::kInt8,    DType::kInt16,   DType::kInt32,  DType::kInt64,
    DType::kFloat16,   DType::kFloat32, DType::kFloat64, DType::kString, DType::kBFloat16};

class SyntaxErrors final : public pb::io::ErrorCollector {
 public:
  explicit SyntaxErrors(FileFindings& findings) : findings_(findings) {}

  void RecordError(int line, pb::io::ColumnNumber column, absl::string_view message) override {
    if (++count_ > kMaxSyntaxErrors) return;
    findings_.Error(
        "config-malformed",
        absl::StrFormat("line %d, column %d: %s", line + 1, column + 1,
                        absl::StrReplaceAll(absl::StripSuffix(message, "."), {{"inference.", ""}})
                            .substr(0, 300)));
  }

  // Protobuf reports unknown fields as warnings. Treat them as errors, except in sections that
  // onnxd does not read.
  void RecordWarning(int line, pb::io::ColumnNumber column, absl::string_view message) override {
    if (!absl::StrContains(message, "\"inference.Unread\"")) RecordError(line, column, message);
  }

  bool any() const { return count_ > 0; }

 private:
  FileFindings& findings_;
  int count_ = 0;
};

// The colon in `step: [ { } ]` is optional, but protobuf cannot skip an unknown field without it.
// Every token stays on its line.
std::string WithColonsBeforeLists(std::string_view text, SyntaxErrors& errors) {
  using pb::io::Tokenizer;
  pb::io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  Tokenizer tokens(&stream, &errors);
  tokens.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
  tokens.set_allow_f_after_float(true);
  std::string result;
  while (tokens.Next()) {
    const Tokenizer::Token& before = tokens.previous();
    const Tokenizer::Token& token = tokens.current();
    const bool colon = before.type == Tokenizer::TYPE_IDENTIFIER && token.text == "[";
    const int gap = token.column - (token.line == before.line ? before.end_column : 0);
    result.append(token.line - before.line, '\n').append(std::max(gap - (colon ? 1 : 0), 0), ' ');
    absl::StrAppend(&result, colon ? ":" : "", token.text);
  }
  return result;
}

bool ParseText(std::string_view text, inference::ModelConfig& config, FileFindings& findings) {
  SyntaxErrors errors(findings);
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&errors);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(kMaxNesting);
  const std::string parsable = WithColonsBeforeLists(text, errors);
  return !errors.any() && parser.ParseFromString(parsable, &config) && !errors.any();
}

// Empties the sections that are not read, so that unknown keys can be refused everywhere else.
void EmptyUnreadSections(const pb::Descriptor& type, pb::Value& json) {
  if (json.has_list_value()) {
    for (pb::Value& item : *json.mutable_list_value()->mutable_values()) {
      EmptyUnreadSections(type, item);
    }
  }
  if (!json.has_struct_value()) return;
  auto& members = *json.mutable_struct_value()->mutable_fields();
  if (&type == inference::Unread::descriptor()) members.clear();
  for (auto& [key, member] : members) {
    const pb::FieldDescriptor* field = type.FindFieldByName(key);
    if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
    if (field != nullptr && field->message_type() != nullptr) {
      EmptyUnreadSections(*field->message_type(), member);
    }
  }
}

absl::Status ParseJson(std::string_view text, inference::ModelConfig& config) {
  pb::Value json;
  RETURN_IF_ERROR(pb::util::JsonStringToMessage(text, &json));
  EmptyUnreadSections(*inference::ModelConfig::descriptor(), json);
  std::string emptied;
  RETURN_IF_ERROR(pb::util::MessageToJsonString(json, &emptied));
  return pb::util::JsonStringToMessage(emptied, &config);
}

void ReportRefused(const inference::ModelConfig& config, FileFindings& findings) {
  const auto refuse = [&](bool present, std::string_view field, std::string_view advice) {
    if (!present) return;
    findings.Error("unsupported-config", absl::StrCat(field, " is not supported"), advice);
  };
  const auto other = [](std::string_view value, std::string_view ours) {
    return !value.empty() && value != ours;
  };
  constexpr std::string_view kOnlyOnnx = "onnxd runs ONNX models; export this one to ONNX";
  const bool ensemble = config.has_ensemble_scheduling() || config.platform() == "ensemble";
  const bool foreign = other(config.backend(), "onnxruntime");
  refuse(!ensemble && foreign, absl::StrCat("backend ", Quoted(config.backend())), kOnlyOnnx);
  refuse(!ensemble && !foreign && other(config.platform(), "onnxruntime_onnx"),
         absl::StrCat("platform ", Quoted(config.platform())), kOnlyOnnx);
  refuse(config.sequence_batching().iterative_sequence(), "iterative_sequence",
         "Each request gets exactly one response");
  const bool cached = config.response_cache().enable();
  refuse(cached && config.has_sequence_batching(), "response_cache with sequence_batching",
         "A reply depends on the requests before it");
  refuse(cached && config.model_transaction_policy().decoupled(),
         "response_cache on a decoupled model", "Streams are never cached");
  refuse(config.has_model_operations(), "model_operations", "Custom operators cannot be loaded");
  refuse(config.batch_input_size() > 0, "batch_input", "");
  refuse(config.batch_output_size() > 0, "batch_output", "");
  refuse(config.has_model_repository_agents(), "model_repository_agents", "");
  for (const inference::ModelInput& input : config.input()) {
    refuse(input.allow_ragged_batch(),
           absl::StrCat("allow_ragged_batch on input ", Quoted(input.name())),
           "Requests of different shapes are served without it");
    refuse(input.is_shape_tensor(), absl::StrCat("is_shape_tensor on input ", Quoted(input.name())),
           "");
  }
}

void ReportIgnored(const inference::ModelConfig& config, FileFindings& findings) {
  const auto ignore = [&](bool present, std::string_view field, std::string_view advice = {}) {
    if (present) findings.Warning("config-ignored", absl::StrCat(field, " is ignored"), advice);
  };
  const auto on_gpu = [](const inference::ModelInstanceGroup& group) {
    return group.kind() == inference::ModelInstanceGroup::KIND_GPU || group.gpus_size() > 0;
  };
  ignore(std::ranges::any_of(config.instance_group(), on_gpu), "KIND_GPU in instance_group",
         "The model runs on the CPU");
  ignore(!config.cc_model_filenames().empty(), "cc_model_filenames");
  ignore(!config.metric_tags().empty(), "metric_tags");
  ignore(config.has_optimization(), "optimization");
  ignore(!config.runtime().empty(), "runtime");
  ignore(config.has_model_metrics(), "model_metrics");
  ignore(!config.dynamic_batching().priority_queue_policy().empty(), "priority_queue_policy",
         "default_queue_policy holds for every priority");
  ignore(config.dynamic_batching().default_queue_policy().timeout_action() ==
             inference::ModelQueuePolicy::DELAY,
         "timeout_action: DELAY", "A request that times out is refused");
  std::set<std::string> parameters;
  for (const auto& [key, value] : config.parameters()) parameters.insert(Quoted(key));
  for (const std::string& key : parameters) {
    ignore(true, absl::StrCat("parameter ", key),
           absl::StrContains(key, "thread") ? "All models share the threads of --threads"
                                            : "It is only shown to clients");
  }
}

template <typename Message>
TensorConfig ToTensorConfig(const Message& message, FileFindings& findings) {
  TensorConfig tensor{.name = message.name(),
                      .dims = Shape(message.dims().begin(), message.dims().end()),
                      .any_rank = message.dims().empty()};
  const auto type = static_cast<size_t>(message.data_type());
  if (type < kConfigTypes.size()) {
    tensor.dtype = kConfigTypes[type];
  } else {
    findings.Error("config-malformed", absl::StrFormat("%s has the unknown data_type %d",
                                                       Quoted(tensor.name), message.data_type()));
  }
  if (message.has_reshape()) {
    tensor.reshape.emplace(message.reshape().shape().begin(), message.reshape().shape().end());
  }
  return tensor;
}

VersionPolicy ToVersionPolicy(const inference::ModelConfig& config) {
  if (!config.has_version_policy()) return {};
  const inference::ModelVersionPolicy& policy = config.version_policy();
  // Triton also serves every version for an empty `version_policy {}`.
  if (!policy.has_latest() && !policy.has_specific()) return {.kind = VersionPolicy::Kind::kAll};
  if (policy.has_specific()) {
    const auto& versions = policy.specific().versions();
    return {.kind = VersionPolicy::Kind::kSpecific, .versions = {versions.begin(), versions.end()}};
  }
  return {.latest_count = std::max<int64_t>(policy.latest().num_versions(), 1)};
}

DynamicBatching ToDynamicBatching(const inference::ModelDynamicBatching& batching) {
  const inference::ModelQueuePolicy& queue = batching.default_queue_policy();
  return {.preferred_batch_sizes = {batching.preferred_batch_size().begin(),
                                    batching.preferred_batch_size().end()},
          .max_queue_delay_microseconds = BoundedSetting(batching.max_queue_delay_microseconds()),
          .priority_levels = BoundedSetting(batching.priority_levels()),
          .default_priority_level = BoundedSetting(batching.default_priority_level()),
          .default_timeout_microseconds = BoundedSetting(queue.default_timeout_microseconds()),
          .max_queue_size = queue.max_queue_size()};
}

ServingConfig ToServingConfig(const inference::ModelConfig& message, FileFindings& findings) {
  ServingConfig config{.from_file = true,
                       .max_batch_size = message.max_batch_size(),
                       .version_policy = ToVersionPolicy(message)};
  if (config.max_batch_size < 0) {
    findings.Error("config-malformed", absl::StrFormat("max_batch_size is %d; expected 0 or more",
                                                       config.max_batch_size));
  }
  const auto file_name = [&](std::string_view field, const std::string& name) -> std::string {
    if (name.empty()) return name;
    const absl::StatusOr<std::string> clean = CleanRelativePath(name);
    if (!clean.ok()) findings.Error("config-malformed", At(field, clean.status()).message());
    return clean.value_or("");
  };
  config.default_model_filename =
      file_name("default_model_filename", message.default_model_filename());
  for (const inference::ModelInput& input : message.input()) {
    TensorConfig& tensor = config.inputs.emplace_back(ToTensorConfig(input, findings));
    tensor.optional = input.optional();
    tensor.format = input.format();
  }
  for (const inference::ModelOutput& output : message.output()) {
    config.outputs.emplace_back(ToTensorConfig(output, findings)).label_filename =
        file_name("label_filename", output.label_filename());
  }
  for (const auto& [key, value] : message.parameters()) {
    config.parameters[key] = value.string_value();
  }
  config.response_cache = message.response_cache().enable();
  config.decoupled = message.model_transaction_policy().decoupled();
  if (message.has_dynamic_batching()) {
    config.dynamic_batching = ToDynamicBatching(message.dynamic_batching());
  }
  ReadPipelineConfig(message, config, findings);
  return config;
}

}  // namespace

std::optional<ServingConfig> ParseConfig(std::string_view text, ConfigSyntax syntax,
                                         std::string_view model_name, FileFindings& findings) {
  const absl::StatusOr<std::string> clean = CleanText(text);
  inference::ModelConfig message;
  absl::Status status = clean.status();
  if (status.ok() && syntax == ConfigSyntax::kJson) status = ParseJson(*clean, message);
  if (!status.ok()) {
    findings.Error("config-malformed", status.message().substr(0, 300));
    return std::nullopt;
  }
  if (syntax == ConfigSyntax::kText && !ParseText(*clean, message, findings)) return std::nullopt;

  if (!model_name.empty() && !message.name().empty() && message.name() != model_name) {
    findings.Error("config-mismatch",
                   absl::StrFormat("name is %s, but the model is called %s", Quoted(message.name()),
                                   Quoted(model_name)),
                   absl::StrCat("Remove the line, or write: name: ", Quoted(model_name)));
  }
  ReportRefused(message, findings);
  ReportIgnored(message, findings);
  return ToServingConfig(message, findings);
}

void RefuseDecoupled(const ServingConfig& config, FileFindings findings) {
  if (!config.decoupled) return;
  findings.Error("unsupported-config", "model_transaction_policy.decoupled is not supported",
                 "Only a model that generates sends several responses to a request");
}

int ConfigTypeNumber(DType dtype) {
  const auto* const found = std::ranges::find(kConfigTypes, dtype);
  return found == kConfigTypes.end() ? 0 : static_cast<int>(found - kConfigTypes.begin());
}

DType ConfigType(int number) {
  return number >= 0 && number < std::ssize(kConfigTypes) ? kConfigTypes[number]
                                                          : DType::kUndefined;
}

int64_t BoundedSetting(uint64_t value) {
  return static_cast<int64_t>(std::min(value, uint64_t{1} << 50));
}

std::string ConfigTypeName(DType dtype) {
  return inference::DataType_Name(static_cast<inference::DataType>(ConfigTypeNumber(dtype)));
}

}  // namespace onnxd
