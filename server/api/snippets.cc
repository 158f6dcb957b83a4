#include "server/api/snippets.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "engine/base/text.h"
#include "server/api/shell_text.h"
#include "server/api/wire_tensor.h"
#include "server/servables/example/made_up_input.h"
#include "server/servables/task_info.h"
#include "server/sources/url.h"

namespace onnxd {
namespace {

constexpr std::string_view kTokenOption = R"( -H "Authorization: Bearer $ONNXD_INFERENCE_TOKEN")";
// It has none of the user's text, since an interactive zsh runs comments.
constexpr std::string_view kGuessComment = "# These inputs are a guess. Put in your own.\n";
// For a generator, which would otherwise write until its context is full.
constexpr int kExampleTokens = 30;

// What the calls send, and where.
struct SnippetCall {
  std::string_view model;
  int64_t version;
  const v1::Example& example;
  const Endpoint& endpoint;
  MadeUpInputs inputs;

  bool generates() const { return example.task() == TaskName(TaskKind::kGeneration); }
};

bool IsPlain(char c, std::string_view others) {
  return absl::ascii_isalnum(c) || others.find(c) != std::string_view::npos;
}

// A JSON string is a Python string too.
std::string Literal(std::string_view text) { return JsonWriter().String(text).Take(); }

MadeUpInputs InputsOf(const v1::Example& example) {
  MadeUpInputs inputs;
  for (const v1::ExampleInput& input : example.inputs()) {
    inputs.push_back({input.name(),
                      ParseDatatype(input.datatype()).value_or(DType::kUndefined),
                      {input.shape().begin(), input.shape().end()},
                      {input.values().begin(), input.values().end()},
                      input.is_file()});
  }
  return inputs;
}

bool CanBeSent(const MadeUpInput& input) {
  return input.dtype != DType::kUndefined && !input.values.empty() && IsKnown(input.shape) &&
         CheckElementCount(input.shape).ok();
}

// Protobuf's JSON has all bytes in base64.
std::vector<std::string> JsonValues(const MadeUpInput& input, bool for_protobuf = false) {
  std::vector<std::string> values = input.values;
  for (std::string& value : values) {
    if (input.dtype == DType::kBool) value = value == "0" ? "false" : "true";
    if (input.dtype != DType::kString) continue;
    value = Literal(for_protobuf && !input.is_file ? absl::Base64Escape(value) : value);
  }
  return values;
}

// A JSON array of `count` elements, in which `values` repeat.
void AppendArray(const std::vector<std::string>& values, int64_t count, ShellText& body) {
  const int64_t period = std::ssize(values);
  const bool is_long = count > std::max(kMaxSpelledElements, period);
  const int64_t spelled = is_long ? count % period + period : count;
  body.Append("[");
  for (int64_t i = 0; i < spelled; ++i) {
    body.Append(absl::StrCat(i > 0 ? "," : "", values[i % period]));
    if (is_long && i + 1 == period) {
      body.AppendRepeated("," + absl::StrJoin(values, ","), count / period - 1);
    }
  }
  body.Append("]");
}

// The input's raw bytes, as a JSON string in base64.
void AppendRawBase64(MadeUpInput input, ShellText& body) {
  const int64_t count = ElementCount(input.shape);
  const auto encode = [&](int64_t elements) {
    input.shape = {elements};
    std::string bytes;
    if (const absl::StatusOr<Tensor> tensor = ToTensor(input); tensor.ok())
      AppendRaw(*tensor, bytes);
    return absl::Base64Escape(bytes);
  };
  // Three periods of the values encode without padding.
  const int64_t unit = 3 * std::ssize(input.values);
  const int64_t units = count > kMaxSpelledElements ? count / unit : 0;
  body.Append("\"");
  body.AppendRepeated(encode(unit), units, /*joined=*/true);
  body.Append(encode(count - units * unit) + "\"");
}

// Opens the object of one input. Several inputs get a line each.
void OpenInput(const SnippetCall& call, const MadeUpInput& input, ShellText& body) {
  body.Append(absl::StrCat(&input == call.inputs.data() ? "" : ",",
                           call.inputs.size() > 1 ? "\n  " : "", R"({"name":)", Literal(input.name),
                           R"(,"datatype":)", Literal(DatatypeName(input.dtype)), R"(,"shape":[)",
                           absl::StrJoin(input.shape, ","), "]"));
}

// The request's "parameters" and "outputs", where it has any, into an open object.
void WriteRequestOptions(const v1::Example& example, bool for_protobuf, JsonWriter& json) {
  const auto parameter = [&](std::string_view key, std::string_view field, std::string_view value) {
    json.Key(key);
    for_protobuf ? json.BeginObject().Key(field).Raw(value).EndObject() : json.Raw(value);
  };
  if (const std::string& id = example.sequence_id(); !id.empty()) {
    json.Key("parameters").BeginObject();
    parameter("sequence_id", id.starts_with('"') ? "string_param" : "int64_param", id);
    parameter("sequence_start", "bool_param", "true");
    parameter("sequence_end", "bool_param", "true");
    json.EndObject();
  } else if (example.task() == TaskName(TaskKind::kGeneration)) {
    json.Key("parameters").BeginObject();
    parameter("max_tokens", "int64_param", absl::StrCat(kExampleTokens));
    json.EndObject();
  }
  if (example.outputs().empty()) return;
  json.Key("outputs").BeginArray();
  for (const std::string& name : example.outputs()) {
    json.BeginObject().Key("name").String(name).EndObject();
  }
  json.EndArray();
}

std::string CurlSnippet(const SnippetCall& call) {
  JsonWriter start;
  WriteRequestOptions(call.example, /*for_protobuf=*/false, start.BeginObject());
  ShellText body;
  body.Append(start.Key("inputs").BeginArray().text());
  std::string binary;
  for (const MadeUpInput& input : call.inputs) {
    OpenInput(call, input, body);
    // Only these two inputs take a file in base64.
    if (input.is_file && input.name != kImageInput && input.name != kAudioInput) {
      const size_t before = binary.size();
      if (const absl::StatusOr<Tensor> file = ToTensor(input); file.ok()) AppendRaw(*file, binary);
      body.Append(
          absl::StrCat(R"(,"parameters":{"binary_data_size":)", binary.size() - before, "}"));
    } else {
      body.Append(R"(,"data":)");
      AppendArray(JsonValues(input), ElementCount(input.shape), body);
    }
    body.Append("}");
  }
  body.Append("]}");
  std::string curl = CurlCommand(
      call.endpoint,
      absl::StrCat("/v2/models/", PercentEncode(call.model),
                   call.version > 0 ? absl::StrCat("/versions/", call.version) : "", "/infer"));
  if (!binary.empty()) {
    absl::StrAppend(&curl, " -H 'Inference-Header-Content-Length: ", body.size(), "'");
    body.AppendBinary(binary);
  }
  return body.Feed(curl, "--data-binary @-");
}

// The member of InferTensorContents. Empty for the 16-bit floats, which have none.
std::string_view ContentsField(DType dtype) {
  if (dtype == DType::kBool) return "bool_contents";
  if (dtype == DType::kString) return "bytes_contents";
  if (dtype == DType::kFloat32) return "fp32_contents";
  if (dtype == DType::kFloat64) return "fp64_contents";
  if (dtype == DType::kInt64) return "int64_contents";
  if (dtype == DType::kUint64) return "uint64_contents";
  return !IsInteger(dtype) ? "" : IsSignedInteger(dtype) ? "int_contents" : "uint_contents";
}

// " OPTION FILE" for each of the endpoint's TLS files. `dashes` start an option.
std::string TlsFileOptions(const Endpoint& endpoint, std::string_view dashes) {
  std::string options;
  for (const auto& [name, file] :
       {std::pair("cacert", &endpoint.ca_file), std::pair("cert", &endpoint.certificate_file),
        std::pair("key", &endpoint.key_file)}) {
    if (!file->empty())
      absl::StrAppend(&options, " ", dashes, name, " ", ShellWord(Printable(*file)));
  }
  return options;
}

std::string GrpcurlSnippet(const SnippetCall& call) {
  // grpcurl takes replies of 4 MiB, and a typed element has up to 10 bytes.
  constexpr int64_t kLargeReplyBytes = 256 << 10;
  const bool raw = std::ranges::any_of(
      call.inputs, [](const MadeUpInput& input) { return ContentsField(input.dtype).empty(); });
  JsonWriter start;
  start.BeginObject().Key("model_name").String(call.model);
  if (call.version > 0) start.Key("model_version").String(absl::StrCat(call.version));
  WriteRequestOptions(call.example, /*for_protobuf=*/true, start);
  ShellText body;
  body.Append(start.Key("inputs").BeginArray().text());
  for (const MadeUpInput& input : call.inputs) {
    OpenInput(call, input, body);
    if (!raw) {
      body.Append(absl::StrCat(R"(,"contents":{")", ContentsField(input.dtype), "\":"));
      AppendArray(JsonValues(input, /*for_protobuf=*/true), ElementCount(input.shape), body);
    }
    body.Append(raw ? "}" : "}}");
  }
  for (size_t i = 0; raw && i < call.inputs.size(); ++i) {
    body.Append(i == 0 ? "],\n  \"raw_input_contents\":[" : ",");
    AppendRawBase64(call.inputs[i], body);
  }
  body.Append("]}");
  const Endpoint& endpoint = call.endpoint;
  const std::string grpcurl =
      absl::StrCat("grpcurl", endpoint.tls ? TlsFileOptions(endpoint, "-") : " -plaintext",
                   endpoint.token ? kTokenOption : "",
                   call.example.reply_bytes() > kLargeReplyBytes ? " -max-msg-sz 2147483647" : "");
  return absl::StrCat(body.Feed(grpcurl, "-d @"), " \\\n  ", ShellWord(endpoint.grpc_address),
                      " inference.GRPCInferenceService/ModelInfer");
}

// The lines that make `client`.
std::string PythonClient(const Endpoint& endpoint) {
  const std::string client = "client = triton.InferenceServerClient(" + Literal(endpoint.address);
  if (!endpoint.tls) return client + ")\n";
  std::string text =
      absl::StrCat("tls = ssl.create_default_context(",
                   endpoint.ca_file.empty() ? "" : "cafile=" + Literal(endpoint.ca_file), ")\n");
  if (!endpoint.certificate_file.empty()) {
    absl::StrAppend(&text, "tls.load_cert_chain(", Literal(endpoint.certificate_file), ", ",
                    Literal(endpoint.key_file), ")\n");
  }
  return absl::StrCat(text, client, ", ssl=True, ssl_context_factory=lambda **_: tls)\n");
}

// The arguments of `infer` that follow the inputs.
std::string PythonOptions(const SnippetCall& call) {
  std::vector<std::string> options;
  if (call.version > 0) options.push_back(absl::StrCat("model_version=\"", call.version, "\""));
  if (const std::string& id = call.example.sequence_id(); !id.empty()) {
    options.push_back(absl::StrCat("sequence_id=", id, ", sequence_start=True, sequence_end=True"));
  }
  if (call.generates()) {
    options.push_back(absl::StrCat(R"(parameters={"max_tokens": )", kExampleTokens, "}"));
  }
  if (!call.example.outputs().empty()) {
    const auto request = [](std::string* out, const std::string& name) {
      absl::StrAppend(out, "triton.InferRequestedOutput(", Literal(name), ")");
    };
    options.push_back(
        absl::StrCat("outputs=[", absl::StrJoin(call.example.outputs(), ", ", request), "]"));
  }
  if (call.endpoint.token) {
    options.emplace_back(
        R"(headers={"Authorization": "Bearer " + os.environ.get("ONNXD_INFERENCE_TOKEN", "")})");
  }
  return options.empty() ? "" : ",\n    " + absl::StrJoin(options, ",\n    ");
}

std::string PythonSnippet(const SnippetCall& call) {
  std::string text = absl::StrCat(
      std::ranges::any_of(call.inputs, &MadeUpInput::is_file) ? "import base64\n" : "",
      call.endpoint.token ? "import os\n" : "", call.endpoint.tls ? "import ssl\n" : "",
      R"(import numpy as np
import tritonclient.http as triton  # pip install 'tritonclient[http]'
from tritonclient.utils import triton_to_np_dtype

def tensor(name, datatype, shape, values):
    array = np.resize(np.array(values, triton_to_np_dtype(datatype)), shape)
    return triton.InferInput(name, shape, datatype).set_data_from_numpy(array)

inputs = [
)");
  for (const MadeUpInput& input : call.inputs) {
    const std::string values =
        absl::StrJoin(input.dtype == DType::kString ? JsonValues(input) : input.values, ", ");
    absl::StrAppend(&text, "    tensor(", Literal(input.name), ", ",
                    Literal(DatatypeName(input.dtype)), ", [", absl::StrJoin(input.shape, ", "),
                    "], [", input.is_file ? absl::StrCat("base64.b64decode(", values, ")") : values,
                    "]),\n");
  }
  return absl::StrCat(
      text, "]\n", PythonClient(call.endpoint), "result = client.infer(", Literal(call.model),
      ", inputs", PythonOptions(call), ")\n",
      R"(print({o["name"]: result.as_numpy(o["name"]) for o in result.get_response()["outputs"]}))");
}

std::string TaskSnippet(const SnippetCall& call) {
  const auto is = [&](TaskKind kind) { return call.example.task() == TaskName(kind); };
  const auto curl = [&](std::string_view route) {
    return CurlCommand(call.endpoint, absl::StrCat("/models/", PercentEncode(call.model), route));
  };
  const auto piped = [](std::string_view file) {
    return absl::StrCat("echo ", file, " | base64 -d |\n  ");
  };
  if (is(TaskKind::kEmbedding))
    return curl("/v1/embeddings") + R"( -d '{"input": "Hello, world"}')";
  if (is(TaskKind::kRerank)) {
    return curl("/v1/rerank") +
           R"( -d '{"query": "Who purrs?", "documents": ["Dogs bark", "Cats purr"]}')";
  }
  if (is(TaskKind::kGeneration)) {
    return absl::StrCat(curl("/v1/completions"),
                        R"( -d '{"prompt": "Once upon a time", "max_tokens": )", kExampleTokens,
                        "}'");
  }
  if (is(TaskKind::kTranscription)) {
    return absl::StrCat(
        "# This sends a moment of silence. For your own file: -F file=@speech.wav\n",
        piped(kExampleAudio), curl("/v1/audio/transcriptions"), " -F file=@-");
  }
  if (is(TaskKind::kImageClassification) || is(TaskKind::kObjectDetection)) {
    return absl::StrCat("# This sends a black image. For your own: --data-binary @photo.jpg\n",
                        piped(kExampleImage), curl(""), " --data-binary @-");
  }
  return curl("") + R"( -d '{"inputs": "Ada loves Rome"}')";
}

}  // namespace

Snippets MakeSnippets(std::string_view model, int64_t version, const v1::Example& example,
                      const Endpoint& endpoint) {
  const SnippetCall call{model, version, example, endpoint, InputsOf(example)};
  Snippets snippets;
  if (!std::ranges::all_of(call.inputs, CanBeSent)) return snippets;
  const std::string comment(example.problem().empty() ? "" : kGuessComment);
  if (!endpoint.grpc_address.empty()) snippets.grpcurl = comment + GrpcurlSnippet(call);
  if (endpoint.address.empty()) return snippets;
  snippets.curl = comment + CurlSnippet(call);
  snippets.python = comment + PythonSnippet(call);
  if (!example.task().empty()) snippets.task = TaskSnippet(call);
  return snippets;
}

std::string SnippetsText(const Snippets& snippets, const v1::Example& example, bool all) {
  std::string text;
  if (!example.problem().empty()) {
    text = absl::StrCat("\nNo inputs are known to work: ", Printable(example.problem()), "\n");
  }
  const auto add = [&](std::string_view heading, const std::string& snippet) {
    if (!snippet.empty()) absl::StrAppend(&text, "\n", heading, ":\n\n", snippet, "\n");
  };
  add("Call it with curl", snippets.task.empty() ? snippets.curl : snippets.task);
  if (all || snippets.task.empty()) add("Or from Python", snippets.python);
  if (snippets.curl.empty()) add("Call it with grpcurl", snippets.grpcurl);
  if (all && !snippets.curl.empty()) add("Or with grpcurl", snippets.grpcurl);
  return text;
}

void WriteExampleMembers(const Snippets& snippets, const v1::Example& example, JsonWriter& json) {
  json.Key("example").BeginObject();
  if (!example.problem().empty()) json.Key("problem").String(example.problem());
  if (!example.task().empty()) json.Key("task").String(example.task());
  WriteRequestOptions(example, /*for_protobuf=*/false, json);
  json.Key("inputs").BeginArray();
  for (const MadeUpInput& input : InputsOf(example)) {
    json.BeginObject().Key("name").String(input.name);
    json.Key("datatype").String(DatatypeName(input.dtype)).Key("shape").Ints(input.shape);
    json.Key("values").BeginArray();
    for (const std::string& value : JsonValues(input)) json.Raw(value);
    json.EndArray().EndObject();
  }
  json.EndArray().EndObject();
  if (snippets.curl.empty() && snippets.grpcurl.empty()) return;
  json.Key("snippets").BeginObject();
  for (const auto& [key, snippet] :
       {std::pair("curl", &snippets.curl), std::pair("python", &snippets.python),
        std::pair("grpcurl", &snippets.grpcurl), std::pair("task", &snippets.task)}) {
    if (!snippet->empty()) json.Key(key).String(*snippet);
  }
  json.EndObject();
}

std::string CurlCommand(const Endpoint& endpoint, std::string_view path) {
  return absl::StrCat(
      "curl ",
      ShellWord(absl::StrCat(endpoint.tls ? "https://" : "http://", endpoint.address, path)),
      TlsFileOptions(endpoint, "--"), endpoint.token ? kTokenOption : "");
}

std::string ShellWord(std::string_view text) {
  const auto plain = [](char c) { return IsPlain(c, "-_./:%,"); };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

}  // namespace onnxd
