#include "server/config/task_file_names.h"

#include <set>

#include "server/common/json_reader.h"
#include "server/store/names.h"

namespace onnxd {

std::vector<std::string> NetworkFileNames(absl::FunctionRef<bool(std::string_view)> exists) {
  std::vector<std::string> names = {"config.json",
                                    exists("tokenizer.json") ? "tokenizer.json" : "vocab.txt",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "preprocessor_config.json",
                                    "generation_config.json",
                                    "genai_config.json",
                                    "chat_template.jinja"};
  std::erase_if(names, [&](const std::string& name) { return !exists(name); });
  return names;
}

std::vector<std::string> SentenceFileNames(std::string modules,
                                           absl::FunctionRef<bool(std::string_view)> exists) {
  std::set<std::string> names = {std::string(kModulesFile), "sentence_bert_config.json",
                                 "config_sentence_transformers.json"};
  const absl::StatusOr<JsonTree> tree = ParseJsonFile(std::move(modules));
  if (const auto* list = tree.ok() ? tree->root.As<JsonValue::Array>() : nullptr) {
    for (const JsonValue& module : *list) {
      // The network's own module has the empty path, which is refused here with those that escape.
      const absl::StatusOr<std::string> folder =
          CleanRelativePath(module.Get<std::string>("path", "").value_or(""));
      if (!folder.ok()) continue;
      names.insert(*folder + "/config.json");
      // Older models keep the network in 0_Transformer/. Its weights are in the graph already.
      if (!module.Get<std::string>("type", "").value_or("").ends_with("Transformer")) {
        names.insert(*folder + "/model.safetensors");
      }
    }
  }
  std::erase_if(names, [&](const std::string& name) { return !exists(name); });
  return {names.begin(), names.end()};
}

}  // namespace onnxd
