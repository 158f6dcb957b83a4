#include "server/api/snippets.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "server/api/wire_tensor.h"
#include "server/common/json_writer.h"
#include "server/config/task_settings.h"

namespace onnxd {
namespace {

// More than this many zeros are piped in as binary data, and not spelled out.
constexpr int64_t kMaxSpelledElements = 64;

int64_t UsualSize(Dims shape, size_t axis) {
  constexpr int64_t kSide = 224;
  if (axis == 0) return 1;
  if (shape.size() == 4 && shape[2] < 0 && shape[3] < 0) return axis == 1 ? 3 : kSide;
  if (shape.size() == 4 && shape[1] < 0 && shape[2] < 0) return kSide;
  return 16;
}

struct ExampleInput {
  const v1::ValueSpec* spec;
  // kUndefined if the protocol lacks the type.
  DType dtype;
  Shape shape;
};

// The inputs that a request must have.
std::vector<ExampleInput> ExampleInputs(const ValueSpecProtos& inputs) {
  ExampleShapes shapes;
  std::vector<ExampleInput> examples;
  for (const v1::ValueSpec& spec : inputs) {
    if (spec.optional()) continue;
    const std::vector<std::string> dim_names(spec.dim_names().begin(), spec.dim_names().end());
    examples.push_back({&spec, ParseDatatype(spec.datatype()).value_or(DType::kUndefined),
                        shapes.For(spec.has_rank(), spec.shape(), dim_names)});
  }
  return examples;
}

bool CanBeSent(std::span<const ExampleInput> inputs, const Endpoint& endpoint) {
  return !endpoint.address.empty() && std::ranges::all_of(inputs, [](const ExampleInput& input) {
    return input.spec->kind() == "tensor" && input.dtype != DType::kUndefined &&
           CheckElementCount(input.shape).ok();
  });
}

bool IsPlain(char c, std::string_view others) {
  return absl::ascii_isalnum(c) || others.find(c) != std::string_view::npos;
}

std::string PercentEncoded(std::string_view text) {
  std::string encoded;
  for (const char c : text) {
    encoded +=
        IsPlain(c, "-_.") ? std::string(1, c) : absl::StrFormat("%%%02X", static_cast<uint8_t>(c));
  }
  return encoded;
}

// A JSON string is a Python string too.
std::string Literal(std::string_view text) { return JsonWriter().String(text).Take(); }

std::string Curl(const Endpoint& endpoint, std::string_view path) {
  return absl::StrCat(
      "curl ",
      ShellWord(absl::StrCat(endpoint.tls ? "https://" : "http://", endpoint.address, path)),
      endpoint.token ? " -H \"Authorization: Bearer $ONNXD_INFERENCE_TOKEN\"" : "");
}

std::string NumpyZeros(const ExampleInput& input) {
  const std::string shape = absl::StrCat("[", absl::StrJoin(input.shape, ", "), "]");
  const DType dtype = input.dtype;
  if (dtype == DType::kString) return absl::StrCat("np.full(", shape, ", b\"\", dtype=object)");
  return absl::StrCat("np.zeros(", shape, ", dtype=triton_to_np_dtype(",
                      Literal(DatatypeName(dtype)), "))");
}

}  // namespace

Shape ExampleShapes::For(bool has_rank, Dims shape, std::span<const std::string> dim_names) {
  if (!has_rank) return {1};
  Shape sizes(shape.begin(), shape.end());
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] >= 0) continue;
    sizes[axis] = UsualSize(shape, axis);
    if (axis < dim_names.size() && !dim_names[axis].empty()) {
      sizes[axis] = named_sizes_.emplace(dim_names[axis], sizes[axis]).first->second;
    }
  }
  return sizes;
}

std::string ShellWord(std::string_view text) {
  const auto plain = [](char c) { return IsPlain(c, "-_./:%"); };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

std::string CurlSnippet(std::string_view model, const ValueSpecProtos& inputs,
                        const Endpoint& endpoint) {
  const std::vector<ExampleInput> examples = ExampleInputs(inputs);
  if (!CanBeSent(examples, endpoint)) return {};
  JsonWriter json;
  int64_t piped_bytes = 0;
  json.BeginObject().Key("inputs").BeginArray();
  for (const auto& [spec, dtype, shape] : examples) {
    json.BeginObject().Key("name").String(spec->name());
    json.Key("datatype").String(DatatypeName(dtype)).Key("shape").Ints(shape);
    const bool is_string = dtype == DType::kString;
    const int64_t count = ElementCount(shape);
    if (count > kMaxSpelledElements) {
      // Four zero bytes are an empty string.
      const int64_t bytes = count * (is_string ? 4 : ElementSize(dtype));
      piped_bytes = AddSizes(piped_bytes, bytes);
      json.Key("parameters").BeginObject().Key("binary_data_size").Int(bytes).EndObject();
    } else {
      json.Key("data").BeginArray();
      for (int64_t i = 0; i < count; ++i) {
        json.Raw(is_string ? "\"\"" : dtype == DType::kBool ? "false" : "0");
      }
      json.EndArray();
    }
    json.EndObject();
  }
  const std::string body = json.EndArray().EndObject().Take();
  const std::string curl = Curl(endpoint, "/v2/models/" + PercentEncoded(model) + "/infer");
  if (piped_bytes == 0) return absl::StrCat(curl, " -d ", ShellWord(body));
  return absl::StrCat("{ printf %s ", ShellWord(body), "; head -c ", piped_bytes,
                      " /dev/zero; } |\n", curl,
                      " -H 'Inference-Header-Content-Length: ", body.size(), "' --data-binary @-");
}

std::string TaskSnippet(std::string_view model, std::string_view task, const Endpoint& endpoint) {
  if (task.empty() || endpoint.address.empty()) return {};
  const std::string path = "/models/" + PercentEncoded(model);
  if (task == TaskName(TaskKind::kEmbedding)) {
    return Curl(endpoint, path + "/v1/embeddings") + R"( -d '{"input": "Hello, world"}')";
  }
  if (task == TaskName(TaskKind::kRerank)) {
    return Curl(endpoint, path + "/v1/rerank") +
           R"( -d '{"query": "Who purrs?", "documents": ["Dogs bark", "Cats purr"]}')";
  }
  if (task == TaskName(TaskKind::kGeneration)) {
    return Curl(endpoint, path + "/v1/completions") +
           R"( -d '{"prompt": "Once upon a time", "max_tokens": 30}')";
  }
  if (task == TaskName(TaskKind::kTranscription)) {
    return Curl(endpoint, path + "/v1/audio/transcriptions") + " -F file=@speech.wav";
  }
  const bool takes_images = task == TaskName(TaskKind::kImageClassification) ||
                            task == TaskName(TaskKind::kObjectDetection);
  return Curl(endpoint, path) + (takes_images ? " --data-binary @photo.jpg"
                                              : R"( -d '{"inputs": "Ada loved her day in Rome"}')");
}

std::string PythonSnippet(std::string_view model, const ValueSpecProtos& inputs,
                          const Endpoint& endpoint) {
  const std::vector<ExampleInput> examples = ExampleInputs(inputs);
  if (!CanBeSent(examples, endpoint)) return {};
  std::string text =
      absl::StrCat(endpoint.token ? "import os\n" : "", "import numpy as np\n",
                   "import tritonclient.http as triton  # pip install 'tritonclient[http]'\n",
                   "from tritonclient.utils import triton_to_np_dtype\n", "inputs = [\n");
  for (const ExampleInput& input : examples) {
    absl::StrAppend(&text, "    triton.InferInput(", Literal(input.spec->name()), ", [",
                    absl::StrJoin(input.shape, ", "), "], ", Literal(DatatypeName(input.dtype)),
                    ").set_data_from_numpy(\n        ", NumpyZeros(input), "),\n");
  }
  absl::StrAppend(&text, "]\nclient = triton.InferenceServerClient(", Literal(endpoint.address),
                  endpoint.tls ? ", ssl=True" : "", ")\nresult = client.infer(", Literal(model),
                  ", inputs",
                  endpoint.token ? ", headers={\n    \"Authorization\": \"Bearer \" + "
                                   "os.environ.get(\"ONNXD_INFERENCE_TOKEN\", \"\")}"
                                 : "",
                  ")\nprint({o[\"name\"]: result.as_numpy(o[\"name\"]) for o in "
                  "result.get_response()[\"outputs\"]})");
  return text;
}

}  // namespace onnxd
