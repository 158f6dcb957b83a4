#include "server/cli/task_arguments.h"

#include <re2/re2.h>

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

// A text that is one word with such an ending is more likely the name of a file that is missing.
bool NamesFile(std::string_view argument, std::initializer_list<std::string_view> suffixes) {
  return (IsFile(argument) || !absl::StrContains(argument, ' ')) &&
         std::ranges::any_of(suffixes, [&](std::string_view suffix) {
           return absl::EndsWithIgnoreCase(argument, suffix);
         });
}

bool IsTensorArgument(std::string_view argument, std::span<const ValueSpec> specs) {
  static const LazyRE2 numbers = {R"((\w+=)?\[[][\d\s.,eE+-]*)"};
  const auto is_its_name = [&](const ValueSpec& spec) {
    return spec.dtype != DType::kString && argument.starts_with(spec.name + "=");
  };
  for (const std::string_view input : {kTextInput, kQueryInput, kPromptInput}) {
    if (argument.starts_with(absl::StrCat(input, "="))) return false;
  }
  if (NamesFile(argument, {".jpg", ".jpeg", ".png", ".webp"})) return false;
  return RE2::FullMatch(argument, *numbers) || std::ranges::any_of(specs, is_its_name) ||
         NamesFile(argument, {".npy", ".npz", ".pb", ".json"});
}

absl::StatusOr<std::string> ReadContent(std::string_view input, std::string_view argument,
                                        bool is_named) {
  constexpr int64_t kMaxFileBytes = 1 << 30;
  if (input == kImageInput || input == kAudioInput) {
    if (!IsFile(argument)) {
      return Invalid("the model takes %s files, and there is no file %s", input, Quoted(argument));
    }
    return ReadFile(argument, kMaxFileBytes);
  }
  if (IsFile(argument) && absl::EndsWithIgnoreCase(argument, ".txt")) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(argument, kMaxFileBytes));
    return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  }
  const bool is_path = NamesFile(argument, {".txt", ".jpg", ".jpeg", ".png", ".webp", ".wav",
                                            ".flac", ".ogg", ".mp3"}) ||
                       (IsFile(argument) && Path(argument).has_extension()) ||
                       (IsFolder(argument) && absl::StrContains(argument, '/'));
  if (!is_path || is_named) return std::string(argument);
  return Invalid("%s is no .txt file that exists. To send it as a text, put text= before it",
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
  const bool takes_files = inputs[0] == kImageInput || inputs[0] == kAudioInput;
  if (arguments.empty()) {
    return takes_files ? Invalid("give an %s file", inputs[0]) : Invalid("give a text");
  }
  const bool names_query = std::ranges::any_of(
      arguments, [](std::string_view argument) { return argument.starts_with("query="); });
  std::map<std::string, std::vector<std::string>> contents;
  for (std::string_view argument : arguments) {
    std::string_view input = takes_files ? std::string_view(inputs[0]) : kTextInput;
    if (inputs[0] == kQueryInput && contents.empty() && !names_query) input = kQueryInput;
    const auto named = std::ranges::find_if(inputs, [&](const std::string& each) {
      return absl::ConsumePrefix(&argument, each + "=");
    });
    if (named != inputs.end()) input = *named;
    ASSIGN_OR_RETURN(contents[std::string(input)].emplace_back(),
                     ReadContent(input, argument, named != inputs.end()));
  }
  std::vector<NamedValue> values;
  for (const auto& [name, strings] : contents) {
    ASSIGN_OR_RETURN(Tensor tensor, Tensor::Vector<std::string>(strings));
    values.push_back({name, std::move(tensor)});
  }
  return values;
}

}  // namespace onnxd
