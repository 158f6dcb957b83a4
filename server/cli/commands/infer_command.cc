// onnxd infer: one request to a server.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/cli/client.h"
#include "server/cli/commands/commands.h"
#include "server/cli/formats/value_files.h"
#include "server/cli/generate.h"
#include "server/cli/output.h"
#include "server/cli/task_arguments.h"
#include "server/common/json_reader.h"
#include "server/http/routes/infer_json.h"

namespace onnxd {
namespace {

struct InferSettings {
  std::string name;
  std::vector<std::string> inputs;
  std::string version;
  std::vector<std::string> outputs;
  int64_t top = 0;
  int64_t max_tokens = 0;
  std::string input_dir;
  std::string output_dir;
  bool json = false;
  ClientOptions client;

  // Whether a task's answer is printed for a person to read, and not as tensors.
  bool PrintsPlainly() const { return !json && outputs.empty() && output_dir.empty(); }
};

bool LooksLikeJson(std::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  double number = 0;
  return text.starts_with('[') || text.starts_with('"') || text == "true" || text == "false" ||
         absl::SimpleAtod(text, &number);
}

std::string SpecsText(std::span<const ValueSpec> specs) {
  return absl::StrJoin(specs, ", ", [](std::string* out, const ValueSpec& spec) {
    absl::StrAppend(out, Quoted(spec.name), " ", spec.TypeString());
  });
}

// `argument` is VALUE or NAME=VALUE. Without a name, it is for input number `position`.
absl::StatusOr<NamedValue> ReadArgument(std::string_view argument, std::span<const ValueSpec> specs,
                                        size_t position) {
  const auto named = std::ranges::find_if(specs, [&](const ValueSpec& spec) {
    return argument.starts_with(absl::StrCat(spec.name, "="));
  });
  if (named != specs.end()) {
    argument.remove_prefix(named->name.size() + 1);
    position = named - specs.begin();
  } else if (const size_t equals = argument.find('=');
             equals != std::string_view::npos && !IsFile(argument) && !LooksLikeJson(argument)) {
    return Invalid("the model has no input %s; it has %s", Quoted(argument.substr(0, equals)),
                   SpecsText(specs));
  } else if (position >= specs.size()) {
    return Invalid("too many inputs; the model has %s. Give the values of one as '[1, 2, ...]'",
                   SpecsText(specs));
  }
  const ValueSpec& spec = specs[position];
  if (IsFile(argument) || !LooksLikeJson(argument)) {
    if (!IsFile(argument)) {
      return Invalid(R"(%s is neither a file nor JSON such as [[1, 2]] or ["text"])",
                     Quoted(argument));
    }
    ASSIGN_OR_RETURN(NamedValue value, ReadValueFile(argument, specs, position));
    if (named != specs.end()) value.name = spec.name;
    return value;
  }
  absl::StatusOr<Tensor> tensor = ParseJsonValues(argument, spec);
  RETURN_IF_ERROR(At(absl::StrCat("input ", Quoted(spec.name)), tensor.status()));
  return NamedValue{spec.name, *std::move(tensor)};
}

absl::StatusOr<InferRequest> MakeRequest(const InferSettings& s, std::span<const ValueSpec> specs) {
  InferRequest request{.model_name = s.name, .model_version = s.version};
  if (!s.input_dir.empty()) {
    ASSIGN_OR_RETURN(InputFolder folder, ReadInputFolder(s.input_dir, specs));
    request.inputs = std::move(folder.inputs);
  }
  for (const std::string& argument : s.inputs) {
    ASSIGN_OR_RETURN(NamedValue input, ReadArgument(argument, specs, request.inputs.size()));
    request.inputs.push_back(std::move(input));
  }
  if (request.inputs.empty() && !specs.empty()) {
    return Invalid("give a file or JSON values for %s", SpecsText(specs));
  }
  if (s.top > 0 && s.outputs.empty()) return Invalid("--top needs --output NAME");
  for (const std::string& output : s.outputs) request.outputs.push_back({output, s.top});
  return request;
}

absl::StatusOr<InferRequest> MakeTaskRequest(const InferSettings& s,
                                             std::span<const std::string> task_inputs) {
  InferRequest request{.model_name = s.name, .model_version = s.version};
  ASSIGN_OR_RETURN(request.inputs, ReadTaskArguments(s.inputs, task_inputs));
  if (AnswersWithText(task_inputs)) {
    if (s.inputs.size() > 1) {
      return Invalid("the model takes one input, but got %d. Put a text in quotes",
                     s.inputs.size());
    }
    RETURN_IF_ERROR(AskAsChat(task_inputs, request));
    if (s.max_tokens != 0) request.task.generation.max_tokens = s.max_tokens;
  }
  for (const std::string& output : s.outputs) request.outputs.push_back({output, s.top});
  if (s.top > 0 && s.outputs.empty()) {
    // PrintClasses ranks the scores itself.
    request.outputs.push_back({std::string(kScoresOutput), s.PrintsPlainly() ? 0 : s.top});
  }
  return request;
}

// A task's entities, objects and tokens are JSON already.
bool HoldsJson(const InferOutput& output) {
  return output.tensor.dtype() == DType::kString &&
         (output.name == kEntitiesOutput || output.name == kObjectsOutput ||
          output.name == kTokensOutput);
}

std::string ValuesText(const Tensor& tensor) {
  constexpr int64_t kShown = 20;
  std::vector<std::string> items;
  for (int64_t i = 0; i < std::min(tensor.size(), kShown); ++i) {
    JsonWriter json;
    WriteElement(tensor, i, json);
    items.push_back(IsFloat(tensor.dtype()) ? absl::StrCat(tensor.DoubleAt(i)) : json.Take());
  }
  if (tensor.size() > kShown)
    items.push_back(absl::StrCat("and ", tensor.size() - kShown, " more"));
  return absl::StrJoin(items, ", ");
}

// Prints each input's best classes. `scores` is [inputs, classes], and `labels` a JSON array.
absl::Status PrintClasses(const InferSettings& s, const Tensor& scores, const std::string& labels) {
  constexpr int64_t kDefaultTop = 5;
  ASSIGN_OR_RETURN(const JsonTree tree, ParseJsonFile(labels));
  const auto* names = tree.root.As<JsonValue::Array>();
  if (names == nullptr || !IsFloat(scores.dtype()) || scores.shape().size() != 2 ||
      scores.shape()[1] != std::ssize(*names)) {
    return Invalid("the server's labels do not fit its scores, %s", scores.TypeString());
  }
  const int64_t inputs = scores.shape()[0];
  const int64_t classes = scores.shape()[1];
  for (int64_t input = 0; input < inputs; ++input) {
    if (inputs > 1) {
      // A pair of texts is two arguments.
      const std::string heading =
          inputs == std::ssize(s.inputs) ? s.inputs[input] : absl::StrCat("input ", input);
      PrintLine(absl::StrCat(input > 0 ? "\n" : "", Printable(heading), ":"));
    }
    const auto score = [&](int64_t index) { return scores.DoubleAt(input * classes + index); };
    std::vector<int64_t> best(classes);
    std::iota(best.begin(), best.end(), 0);
    std::ranges::stable_sort(best, std::greater(), [&](int64_t index) {
      return std::isnan(score(index)) ? -HUGE_VAL : score(index);
    });
    best.resize(std::min(classes, s.top > 0 ? s.top : kDefaultTop));
    std::vector<std::vector<std::string>> rows;
    for (const int64_t index : best) {
      const auto* name = (*names)[index].As<std::string>();
      rows.push_back(
          {absl::StrFormat("%.3f", score(index)), name != nullptr ? *name : absl::StrCat(index)});
    }
    PrintTable(rows);
  }
  return absl::OkStatus();
}

absl::Status PrintAnswer(const InferSettings& s, const Client::Answer& answer, bool from_task) {
  if (!s.output_dir.empty()) {
    RETURN_IF_ERROR(WriteOutputFolder(s.output_dir, answer.outputs, {}, /*as_npy=*/true).status());
  }
  std::vector<InferOutput> outputs;
  for (const auto& [name, value] : answer.outputs) {
    outputs.push_back({name, value.tensor(), answer.class_labels[outputs.size()]});
  }
  if (s.json) {
    ASSIGN_OR_RETURN(const EncodedReply reply,
                     EncodeInferReply(s.name, answer.version, outputs, {}));
    PrintLine(reply.body);
    return absl::OkStatus();
  }
  const auto scores = std::ranges::find(outputs, kScoresOutput, &InferOutput::name);
  if (from_task && s.PrintsPlainly() && scores != outputs.end() && !scores->class_labels.empty()) {
    return PrintClasses(s, scores->tensor, std::string(scores->class_labels));
  }
  std::vector<std::vector<std::string>> rows;
  for (const InferOutput& output : outputs) {
    const auto& [name, tensor, class_labels] = output;
    if (HoldsJson(output)) {
      for (const std::string& json : tensor.values<std::string>()) rows.push_back({name, json});
      continue;
    }
    rows.push_back({name, tensor.TypeString(), ValuesText(tensor)});
    if (class_labels.empty()) continue;
    constexpr size_t kShownBytes = 200;
    rows.push_back({"", "for the classes",
                    absl::StrCat(class_labels.substr(0, kShownBytes),
                                 class_labels.size() > kShownBytes ? "..." : "")});
  }
  PrintTable(rows);
  return absl::OkStatus();
}

int Infer(const InferSettings& s) {
  const auto client = Client::Create(s.client, Privilege::kInference);
  if (!client.ok()) return Fail(client.status(), kExitUsage, s.json);
  const absl::StatusOr<std::vector<ValueSpec>> specs = (*client)->Inputs(s.name, s.version);
  if (!specs.ok()) return FailCall(specs.status(), s.json);
  const absl::StatusOr<std::vector<std::string>> task_inputs =
      s.input_dir.empty() ? TaskInputsFor(**client, s.name, s.version, s.inputs, *specs)
                          : std::vector<std::string>();
  if (!task_inputs.ok()) return FailCall(task_inputs.status(), s.json);
  const absl::StatusOr<InferRequest> request =
      task_inputs->empty() ? MakeRequest(s, *specs) : MakeTaskRequest(s, *task_inputs);
  if (!request.ok()) return Fail(request.status(), kExitUsage, s.json);
  if (AnswersWithText(*task_inputs) && s.PrintsPlainly()) {
    const absl::Status status = PrintGeneratedText(**client, *request);
    return status.ok() ? 0 : FailCall(status, s.json);
  }
  const absl::StatusOr<Client::Answer> answer = (*client)->Infer(*request);
  if (!answer.ok()) return FailCall(answer.status(), s.json);
  const absl::Status printed = PrintAnswer(s, *answer, !task_inputs->empty());
  return printed.ok() ? 0 : Fail(printed, kExitUsage, s.json);
}

}  // namespace

Command InferCommand() {
  const auto s = std::make_shared<InferSettings>();
  return {
      .name = "infer",
      .summary = "Send one request to a server, and print the answer.",
      .details =
          R"(An INPUT is a .npy, .pb or .json file, or JSON values. Inputs come in the model's
order, or as NAME=INPUT. JSON values may leave out the batch axis, or be flat.
For a model with a task, an INPUT is a text, a .txt file, or an image or audio file.
A reranker's first text is the query. A generator's answer is printed as it comes. If it
has a chat template, the text is a question; text_input=TEXT is continued as it is.
Exit codes: 0 answered, 1 refused, 2 wrong usage, 3 the server failed.

Examples:
  onnxd infer all-MiniLM-L6-v2 "a sentence" "and another"
  onnxd infer smollm2 "Why is the sky blue?"
  onnxd infer whisper-tiny speech.wav
  onnxd infer resnet-50 photo.jpg --top 3
  onnxd infer digits config/demo/seven.npy
  onnxd infer iris '[5.1, 3.5, 1.4, 0.2]'
  onnxd infer bert input_ids=ids.npy attention_mask=mask.npy --output-dir out
  onnxd infer resnet cat.npy --output logits --top 5)",
      .flags = WithClientFlags(
          {{.names = "NAME", .target = &s->name, .help = "The model", .required = true},
           {.names = "INPUT", .target = &s->inputs, .help = "Its inputs"},
           {"--version", &s->version, "This version, not the active one", "N"},
           {"--output", &s->outputs, "Only this output; may be repeated", "NAME"},
           {"--top", &s->top, "Give the K best classes of a classifier, or of each --output", "K"},
           {"--max-tokens", &s->max_tokens, "Generate at most this many tokens", "N"},
           {"--input-dir", &s->input_dir, "Read input_N.pb or input_N.npy from here", "DIR"},
           {"--output-dir", &s->output_dir, "Also write output_N.npy here", "DIR"},
           JsonFlag(s->json)},
          s->client),
      .run = [s] { return Infer(*s); }};
}

}  // namespace onnxd
