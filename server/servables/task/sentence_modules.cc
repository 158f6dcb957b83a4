#include "server/servables/task/sentence_modules.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/task/safetensors.h"

namespace onnxd {
namespace {

constexpr std::string_view kModulesFile = "modules.json";

// By Pooling's values.
constexpr auto kPoolingFlags = std::to_array<std::string_view>(
    {"pooling_mode_cls_token", "pooling_mode_max_tokens", "pooling_mode_mean_tokens",
     "pooling_mode_mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens",
     "pooling_mode_lasttoken"});

struct Activation {
  std::string_view name;
  float (*function)(float);
};
constexpr auto kActivations = std::to_array<Activation>({
    {"Identity", [](float x) { return x; }},
    {"Tanh", [](float x) { return std::tanh(x); }},
    {"ReLU", [](float x) { return std::max(x, 0.0f); }},
    {"Sigmoid", [](float x) { return 1 / (1 + std::exp(-x)); }},
    {"GELU", [](float x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2_v<float>)); }},
});

// Python's classes move between packages from one release to the next.
std::string ClassName(std::string_view path) {
  return std::string(path.substr(path.rfind('.') + 1));
}

struct Module {
  std::string type;
  std::string path;

  std::string File(std::string_view name) const {
    return absl::StrCat(path, path.empty() ? "" : "/", name);
  }
};

absl::Status ListModules(const JsonValue& file, std::vector<Module>& modules) {
  constexpr size_t kMaxModules = 32;
  const auto* list = file.As<JsonValue::Array>();
  if (list == nullptr || list->size() > kMaxModules) {
    return Invalid("expected an array of up to %d modules", kMaxModules);
  }
  for (const JsonValue& module : *list) {
    ASSIGN_OR_RETURN(const std::string* type, module.Required<std::string>("type"));
    ASSIGN_OR_RETURN(std::string path, module.Get<std::string>("path", ""));
    modules.push_back({ClassName(*type), std::move(path)});
  }
  return absl::OkStatus();
}

std::vector<Module> ListModules(TaskFolder& folder) {
  std::vector<Module> modules;
  if (folder.Has(kModulesFile)) {
    folder.Read(kModulesFile, [&](const JsonValue& file) { return ListModules(file, modules); });
  }
  return modules;
}

absl::Status ReadPooling(const JsonValue& config, SentenceModules& modules) {
  ASSIGN_OR_RETURN(modules.include_prompt, config.Get("include_prompt", true));
  ASSIGN_OR_RETURN(modules.token_size, config.Get<int64_t>("word_embedding_dimension", kUnknown));
  ASSIGN_OR_RETURN(modules.token_size, config.Get("embedding_dimension", modules.token_size));
  if (const JsonValue* modes = config.Find("pooling_mode")) {
    ASSIGN_OR_RETURN(modules.pooling, ParsePooling(*modes));
    return absl::OkStatus();
  }
  for (size_t mode = 0; mode < kPoolingFlags.size(); ++mode) {
    ASSIGN_OR_RETURN(const bool is_on, config.Get(kPoolingFlags[mode], false));
    if (is_on) modules.pooling.push_back(static_cast<Pooling>(mode));
  }
  return modules.pooling.empty() ? Invalid("it turns no pooling mode on") : absl::OkStatus();
}

absl::Status ReadDenseConfig(const JsonValue& config, DenseModule& dense, bool& has_bias) {
  ASSIGN_OR_RETURN(has_bias, config.Get("bias", true));
  ASSIGN_OR_RETURN(const bool residual, config.Get("use_residual", false));
  if (residual) return Unsupported("\"use_residual\" is not supported");
  ASSIGN_OR_RETURN(const std::string name, config.Get<std::string>("activation_function", "Tanh"));
  const auto* const found = std::ranges::find(kActivations, ClassName(name), &Activation::name);
  if (found == kActivations.end()) {
    return Unsupported("the activation %s is not supported", Quoted(name));
  }
  dense.activation = found->function;
  return absl::OkStatus();
}

absl::Status ReadDenseWeights(std::string_view file, bool has_bias, DenseModule& dense) {
  ASSIGN_OR_RETURN(dense.weight, ReadSafetensor(file, "linear.weight"));
  if (dense.weight.rank() != 2 || dense.weight.size() == 0) {
    return Invalid("expected \"linear.weight\" to be a matrix, but it is %s",
                   dense.weight.TypeString());
  }
  if (!has_bias) return absl::OkStatus();
  ASSIGN_OR_RETURN(dense.bias, ReadSafetensor(file, "linear.bias"));
  if (dense.bias.size() == dense.weight.dim(0)) return absl::OkStatus();
  return Invalid("\"linear.bias\" is %s, but \"linear.weight\" is %s", dense.bias.TypeString(),
                 dense.weight.TypeString());
}

bool Require(TaskFolder& folder, const std::string& file) {
  const bool found = folder.Has(file);
  if (!found) folder.Lacks(file);
  return found;
}

void ReadDense(TaskFolder& folder, const Module& module, DenseModule& dense) {
  bool has_bias = true;
  if (const std::string file = module.File("config.json"); Require(folder, file)) {
    folder.Read(file,
                [&](const JsonValue& config) { return ReadDenseConfig(config, dense, has_bias); });
  }
  if (const std::string file = module.File("model.safetensors"); Require(folder, file)) {
    folder.ReadBytes(
        file, [&](std::string_view bytes) { return ReadDenseWeights(bytes, has_bias, dense); });
  }
}

}  // namespace

bool HasPoolingModule(TaskFolder& folder) {
  return std::ranges::count(ListModules(folder), "Pooling", &Module::type) > 0;
}

SentenceModules ReadSentenceModules(TaskFolder& folder, bool pooling_only) {
  SentenceModules modules;
  bool pooled = false;
  for (const Module& module : ListModules(folder)) {
    if (module.type == "Pooling" && !pooled) {
      pooled = true;
      const std::string file = module.File("config.json");
      const bool overridden = pooling_only || !folder.settings().pooling.empty();
      if (overridden ? folder.Has(file) : Require(folder, file)) {
        folder.Read(file, [&](const JsonValue& config) { return ReadPooling(config, modules); });
      }
    } else if (pooling_only || module.type == "Dropout" ||
               (module.type == "Transformer" && !pooled)) {
      continue;
    } else if (module.type == "Dense" && pooled) {
      DenseModule& dense = modules.dense.emplace_back();
      dense.normalizes_input = std::exchange(modules.normalize, false);
      ReadDense(folder, module, dense);
    } else if (module.type == "Normalize" && pooled) {
      modules.normalize = true;
    } else {
      folder.Blame(kModulesFile, Unsupported("the module %s is not supported %s Pooling",
                                             Quoted(module.type), pooled ? "after" : "before"));
    }
  }
  return modules;
}

}  // namespace onnxd
