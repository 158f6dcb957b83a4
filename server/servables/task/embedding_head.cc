// Pools a text's token vectors into one, as sentence-transformers does.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/servables/task/heads.h"
#include "server/servables/task/sentence_modules.h"

namespace onnxd {
namespace {

constexpr std::string_view kPooledOutput = "sentence_embedding";

using Vector = std::vector<float>;

// Appends the pooling of rows `first` to `end` of `tokens`, which is [1,length,size].
void Pool(Pooling mode, const Tensor& tokens, int64_t first, int64_t end, Vector& out) {
  const int64_t size = tokens.dim(2);
  const auto row = [&](int64_t token) { return tokens.data<float>() + token * size; };
  const float* start = row(mode == Pooling::kLastToken ? end - 1 : first);
  out.insert(out.end(), start, start + size);
  if (mode == Pooling::kCls || mode == Pooling::kLastToken) return;
  const std::span<float> pooled = std::span(out).last(size);
  if (mode == Pooling::kMax) {
    for (int64_t token = first + 1; token < end; ++token) {
      for (int64_t i = 0; i < size; ++i) pooled[i] = std::max(pooled[i], row(token)[i]);
    }
    return;
  }
  std::ranges::fill(pooled, 0);
  float total_weight = 0;
  for (int64_t token = first; token < end; ++token) {
    const float weight = mode == Pooling::kWeightedMean ? token + 1 : 1;
    const float* values = row(token);
    for (int64_t i = 0; i < size; ++i) pooled[i] += weight * values[i];
    total_weight += weight;
  }
  if (mode == Pooling::kMeanSqrtLength) total_weight = std::sqrt(total_weight);
  for (float& value : pooled) value /= total_weight;
}

void Normalize(Vector& vector) {
  // The floor is torch.nn.functional.normalize's.
  const double length = std::max(
      std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0)), 1e-12);
  for (float& value : vector) value = static_cast<float>(value / length);
}

absl::Status CheckDenseInput(const DenseModule& dense, int64_t size) {
  if (!SurelyDiffer(size, dense.weight.dim(1))) return absl::OkStatus();
  return Invalid("a Dense module takes %d numbers, but it would be given %d", dense.weight.dim(1),
                 size);
}

absl::Status ApplyDense(const DenseModule& dense, Vector& vector) {
  RETURN_IF_ERROR(CheckDenseInput(dense, std::ssize(vector)));
  if (dense.normalizes_input) Normalize(vector);
  Vector result(dense.weight.dim(0));
  for (size_t i = 0; i < result.size(); ++i) {
    const float* weights = dense.weight.data<float>() + i * vector.size();
    const float bias = dense.bias ? dense.bias.data<float>()[i] : 0;
    result[i] =
        dense.activation(std::transform_reduce(vector.begin(), vector.end(), weights, bias));
  }
  vector = std::move(result);
  return absl::OkStatus();
}

absl::Status CheckDimensions(const TaskOptions& options, int64_t size) {
  if (!IsKnown(size) || options.dimensions <= size) return absl::OkStatus();
  return Invalid("\"dimensions\" is %d, but the model's embeddings have %d", options.dimensions,
                 size);
}

class EmbeddingHead final : public Head {
 public:
  // With no pooling in `modules`, the graph gives the text's vector.
  EmbeddingHead(SentenceModules modules, std::optional<bool> normalize, int64_t size,
                int64_t usual_size)
      : modules_(std::move(modules)), normalize_(normalize), size_(size), usual_size_(usual_size) {}

  absl::Status CheckOptions(const TaskOptions& options) const override {
    return CheckDimensions(options, size_);
  }

  absl::StatusOr<std::vector<Tensor>> Apply(const TaskItem& item, std::span<const Tensor> outputs,
                                            const TaskOptions& options) const override {
    ASSIGN_OR_RETURN(Vector vector, Pooled(item, outputs[0]));
    for (const DenseModule& dense : modules_.dense) RETURN_IF_ERROR(ApplyDense(dense, vector));
    RETURN_IF_ERROR(CheckDimensions(options, std::ssize(vector)));
    if (options.dimensions > 0) vector.resize(options.dimensions);
    const bool usually = options.normalize_by_default || options.dimensions > 0;
    const std::optional<bool> chosen = options.normalize ? options.normalize : normalize_;
    if (modules_.normalize && !chosen) Normalize(vector);
    if (options.dimensions == 0 && std::ssize(vector) > usual_size_) vector.resize(usual_size_);
    if (chosen.value_or(usually)) Normalize(vector);
    ASSIGN_OR_RETURN(Tensor embedding, Tensor::Vector<float>(vector));
    return std::vector{std::move(embedding)};
  }

 private:
  absl::StatusOr<Vector> Pooled(const TaskItem& item, const Tensor& output) const {
    const int64_t length = std::ssize(item.encoding.tokens);
    if (modules_.pooling.empty() && output.rank() == 2 && output.dim(0) == 1) {
      return Vector(output.data<float>(), output.data<float>() + output.size());
    }
    if (modules_.pooling.empty() || output.rank() != 3 || output.dim(0) != 1 ||
        output.dim(1) < length) {
      return Invalid("the graph gave %s for a text of %d tokens", output.TypeString(), length);
    }
    const int64_t first = modules_.include_prompt ? 0 : std::min(item.prompt_tokens, length - 1);
    Vector vector;
    for (const Pooling mode : modules_.pooling) Pool(mode, output, first, length, vector);
    return vector;
  }

  const SentenceModules modules_;
  const std::optional<bool> normalize_;
  const int64_t size_;
  // sentence-transformers cuts to this length after its last module.
  const int64_t usual_size_;
};

// Exporters that name the output themselves still put it first.
const ValueSpec* TokenOutput(const TaskFolder& folder) {
  for (const char* name : {"token_embeddings", "last_hidden_state"}) {
    if (const ValueSpec* output = folder.Output(name)) return output;
  }
  const std::vector<ValueSpec>& outputs = folder.graph().outputs;
  const bool fits = !outputs.empty() && outputs[0].shape.size() == 3 && outputs[0].name != "logits";
  return fits ? outputs.data() : nullptr;
}

// Null if the tokens' vectors must be pooled here.
const ValueSpec* PooledOutput(TaskFolder& folder, bool include_prompt) {
  if (!folder.settings().pooling.empty()) return nullptr;
  if (TokenOutput(folder) != nullptr)
    return include_prompt ? folder.Output(kPooledOutput) : nullptr;
  if (const ValueSpec* output = folder.Output(kPooledOutput)) return output;
  const bool is_named_task = folder.settings().task && folder.graph().outputs.size() == 1;
  return is_named_task ? folder.graph().outputs.data() : nullptr;
}

SentenceModules ModulesToApply(TaskFolder& folder) {
  const bool has_modules = HasPoolingModule(folder);
  SentenceModules modules = has_modules
                                ? ReadSentenceModules(folder, /*pooling_only=*/false)
                                : SentenceModules{.pooling = {Pooling::kMean}, .normalize = true};
  if (!folder.settings().pooling.empty()) {
    modules.pooling = folder.settings().pooling;
  } else if (!has_modules && folder.ok()) {
    folder.Warn("modules.json", "task-assumed",
                "it is missing or has no Pooling module, so nothing says how to pool the tokens",
                "Embeddings are their mean, normalized. Set \"pooling\" in onnxd.json to choose");
  }
  return modules;
}

// The length of an embedding, or kUnknown.
absl::StatusOr<int64_t> EmbeddingSize(const ValueSpec& tokens, const SentenceModules& modules) {
  int64_t size = LastDimension(tokens);
  if (SurelyDiffer(size, modules.token_size)) {
    return Invalid("the output %s is %s, but the Pooling module takes vectors of %d",
                   Quoted(tokens.name), tokens.TypeString(), modules.token_size);
  }
  size = MultiplySizes(size, std::ssize(modules.pooling));
  for (const DenseModule& dense : modules.dense) {
    RETURN_IF_ERROR(CheckDenseInput(dense, size));
    size = dense.weight.dim(0);
  }
  return size;
}

}  // namespace

void AddEmbeddingHead(TaskFolder& folder, Task& task) {
  SentenceModules modules;
  if (folder.Output(kPooledOutput) != nullptr && HasPoolingModule(folder)) {
    modules = ReadSentenceModules(folder, /*pooling_only=*/true);
  }
  const ValueSpec* output = PooledOutput(folder, modules.include_prompt);
  absl::StatusOr<int64_t> size = kUnknown;
  if (output != nullptr) {
    folder.BlameGraph(CheckFloatOutput(*output, 2, 2));
    task.info.pooling = std::exchange(modules.pooling, {});
    size = LastDimension(*output);
  } else if (output = TokenOutput(folder); output != nullptr) {
    folder.BlameGraph(CheckFloatOutput(*output, 3, 3));
    modules = ModulesToApply(folder);
    task.info.pooling = modules.pooling;
    if (folder.ok()) size = EmbeddingSize(*output, modules);
  } else {
    size = Invalid(
        "embedding needs the output last_hidden_state or token_embeddings or, unless \"pooling\" "
        "is set, sentence_embedding. Export the model for feature-extraction");
  }
  folder.BlameGraph(size.status());
  int64_t usual_size = kMaxElements;
  folder.Read("config_sentence_transformers.json", [&](const JsonValue& config) -> absl::Status {
    ASSIGN_OR_RETURN(usual_size, config.Get("truncate_dim", usual_size));
    return usual_size > 0 ? absl::OkStatus() : Invalid("\"truncate_dim\" is %d", usual_size);
  });
  if (!folder.ok()) return;
  task.graph_outputs = {output->name};
  task.info.outputs = {{.name = std::string(kEmbeddingOutput),
                        .dtype = DType::kFloat32,
                        .dims = {kUnknown, std::min(*size, usual_size)}}};
  task.head = std::make_unique<EmbeddingHead>(std::move(modules), folder.settings().normalize,
                                              *size, usual_size);
}

}  // namespace onnxd
