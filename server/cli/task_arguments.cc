#include "server/cli/task_arguments.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "inference.pb.h"
#include "server/common/json_reader.h"
#include "server/store/files.h"

namespace onnxd {
namespace {

bool IsTensorArgument(std::string_view argument, std::span<const ValueSpec> specs) {
  const auto is_its_name = [&](const ValueSpec& spec) {
    return spec.dtype != DType::kString && argument.starts_with(spec.name + "=");
  };
  const auto is_its_suffix = [&](std::string_view suffix) { return argument.ends_with(suffix); };
  const bool is_numbers = argument.starts_with('[') &&
                          argument.find_first_not_of("[]0123456789.,+-eE \n") == std::string::npos;
  return is_numbers || std::ranges::any_of(specs, is_its_name) ||
         (std::ranges::any_of(std::array{".npy", ".npz", ".pb", ".json"}, is_its_suffix) &&
          IsFile(argument));
}

absl::StatusOr<std::string> ReadContent(std::string_view input, std::string_view argument) {
  constexpr int64_t kMaxFileBytes = 1 << 30;
  if (input == kImageInput) {
    if (!IsFile(argument)) {
      return Invalid("the model takes image files, and there is no file %s", Quoted(argument));
    }
    return ReadFile(argument, kMaxFileBytes);
  }
  if (!IsFile(argument)) return std::string(argument);
  if (absl::EndsWithIgnoreCase(argument, ".txt")) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(argument, kMaxFileBytes));
    return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  }
  if (!Path(argument).has_extension()) return std::string(argument);
  return Invalid("the model takes texts and .txt files, but %s is another kind of file",
                 Quoted(argument));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> TaskInputsFor(Client& client, const std::string& name,
                                                       const std::string& version,
                                                       std::span<const std::string> arguments,
                                                       std::span<const ValueSpec> specs) {
  std::vector<std::string> names;
  if (!arguments.empty() && IsTensorArgument(arguments[0], specs)) return names;
  inference::ModelConfigRequest request;
  request.set_name(name);
  request.set_version(version);
  inference::ModelConfigResponse response;
  RETURN_IF_ERROR(client.Call(request, response));
  const auto listed = response.config().parameters().find("task_inputs");
  if (listed == response.config().parameters().end()) return names;
  // A config.pbtxt may have a parameter of this name for a purpose of its own.
  const absl::StatusOr<JsonTree> inputs = ParseJsonFile(listed->second.string_value());
  if (!inputs.ok() || inputs->root.As<JsonValue::Array>() == nullptr) return names;
  for (const JsonValue& input : *inputs->root.As<JsonValue::Array>()) {
    ASSIGN_OR_RETURN(names.emplace_back(), input.Get<std::string>("name", ""));
  }
  return names;
}

absl::StatusOr<std::vector<NamedValue>> ReadTaskArguments(std::span<const std::string> arguments,
                                                          std::span<const std::string> inputs) {
  const bool takes_images = inputs[0] == kImageInput;
  if (arguments.empty()) return Invalid("give %s", takes_images ? "an image file" : "a text");
  const bool names_query = std::ranges::any_of(
      arguments, [](std::string_view argument) { return argument.starts_with("query="); });
  std::map<std::string, std::vector<std::string>> contents;
  for (std::string_view argument : arguments) {
    std::string_view input = takes_images ? kImageInput : kTextInput;
    if (inputs[0] == kQueryInput && contents.empty() && !names_query) input = kQueryInput;
    const auto named = std::ranges::find_if(inputs, [&](const std::string& each) {
      return absl::ConsumePrefix(&argument, each + "=");
    });
    if (named != inputs.end()) input = *named;
    ASSIGN_OR_RETURN(contents[std::string(input)].emplace_back(), ReadContent(input, argument));
  }
  std::vector<NamedValue> values;
  for (const auto& [name, strings] : contents) {
    ASSIGN_OR_RETURN(Tensor tensor, Tensor::Vector<std::string>(strings));
    values.push_back({name, std::move(tensor)});
  }
  return values;
}

}  // namespace onnxd
