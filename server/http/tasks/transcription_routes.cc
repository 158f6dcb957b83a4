// Speech: OpenAI's /v1/audio/transcriptions, and Hugging Face's inference API.
#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/http/routes/multipart.h"
#include "server/http/tasks/task_json.h"
#include "server/http/tasks/task_routes.h"

namespace onnxd::rest {
namespace {

constexpr TaskNeed kTranscriber{[](TaskKind kind) { return kind == TaskKind::kTranscription; },
                                "a model that transcribes speech"};

std::string_view Text(const InferResponse& response) {
  return *response.outputs[0].tensor.data<std::string>();
}

void AskFor(bool segments, InferRequest& request) {
  request.outputs = {{.name = std::string(kGeneratedTextOutput)}};
  if (segments) request.outputs.push_back({.name = std::string(kTranscriptOutput)});
}

struct Segment {
  double start;
  double end;
  std::string text;
};

absl::StatusOr<std::vector<Segment>> Segments(const InferResponse& response) {
  ASSIGN_OR_RETURN(const JsonTree transcript,
                   ParseJsonFile(*response.outputs[1].tensor.data<std::string>()));
  ASSIGN_OR_RETURN(const auto* items, transcript.root.Required<JsonValue::Array>("segments"));
  std::vector<Segment> segments;
  for (const JsonValue& item : *items) {
    Segment& segment = segments.emplace_back();
    ASSIGN_OR_RETURN(segment.start, item.GetNumber("start", 0));
    ASSIGN_OR_RETURN(segment.end, item.GetNumber("end", 0));
    ASSIGN_OR_RETURN(segment.text, item.Get<std::string>("text", ""));
  }
  return segments;
}

absl::Status WriteJson(const InferResponse& response, CountedJson& json) {
  json.BeginObject().Key("text").String(Text(response)).EndObject();
  return json.Count();
}

absl::Status WriteVerboseJson(const InferResponse& response, CountedJson& json) {
  const std::string_view transcript = *response.outputs[1].tensor.data<std::string>();
  json.BeginObject().Key("task").String("transcribe").Key("text").String(Text(response));
  json.Raw(transcript.substr(1, transcript.size() - 2)).EndObject();
  return json.Count();
}

// A reply that is not JSON is written as one raw value.
absl::Status WriteText(const InferResponse& response, CountedJson& body) {
  body.Raw(absl::StrCat(Text(response), "\n"));
  return body.Count();
}

std::string Clock(double seconds, char separator) {
  const int64_t ms = std::llround(seconds * 1000);
  return absl::StrFormat("%02d:%02d:%02d%c%03d", ms / 3'600'000, ms / 60'000 % 60, ms / 1000 % 60,
                         separator, ms % 1000);
}

// A blank line would end the cue, and an arrow would start another. WebVTT's text is markup.
std::string CueText(std::string_view text, bool is_vtt) {
  std::string line =
      absl::StrReplaceAll(absl::StripAsciiWhitespace(text), {{"\n", " "}, {"\r", " "}});
  if (is_vtt) return absl::StrReplaceAll(line, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
  return absl::StrReplaceAll(line, {{"-->", "-- >"}});
}

template <bool kIsVtt>
absl::Status WriteSubtitles(const InferResponse& response, CountedJson& body) {
  constexpr char kSeparator = kIsVtt ? '.' : ',';
  ASSIGN_OR_RETURN(const std::vector<Segment> segments, Segments(response));
  std::string file = kIsVtt ? "WEBVTT\n\n" : "";
  int number = 0;
  for (const Segment& segment : segments) {
    const std::string text = CueText(segment.text, kIsVtt);
    if (text.empty()) continue;
    if (!kIsVtt) absl::StrAppend(&file, ++number, "\n");
    absl::StrAppend(&file, Clock(segment.start, kSeparator), " --> ",
                    Clock(segment.end, kSeparator), "\n", text, "\n\n");
  }
  body.Raw(file);
  return body.Count();
}

absl::Status WriteChunks(const InferResponse& response, CountedJson& json) {
  ASSIGN_OR_RETURN(const std::vector<Segment> segments, Segments(response));
  json.BeginObject().Key("text").String(Text(response)).Key("chunks").BeginArray();
  for (const Segment& segment : segments) {
    json.BeginObject().Key("text").String(segment.text).Key("timestamp").BeginArray();
    json.Double(segment.start).Double(segment.end).EndArray().EndObject();
  }
  json.EndArray().EndObject();
  return json.Count();
}

struct Format {
  std::string_view name;
  std::string_view content_type;
  bool has_segments;
  absl::Status (*write)(const InferResponse&, CountedJson&);
};

constexpr auto kFormats = std::to_array<Format>({
    {"json", "application/json", false, WriteJson},
    {"text", "text/plain; charset=utf-8", false, WriteText},
    {"srt", "text/plain; charset=utf-8", true, WriteSubtitles<false>},
    {"vtt", "text/vtt; charset=utf-8", true, WriteSubtitles<true>},
    {"verbose_json", "application/json", true, WriteVerboseJson},
});

// Fields that are taken only with one value, which is what onnxd does anyway.
using FixedField = std::pair<std::string_view, std::string_view>;
constexpr auto kFixedFields = std::to_array<FixedField>({
    {"stream", "false"},
    {"timestamp_granularities", "segment"},
    {"chunking_strategy", "auto"},
    {"task", "transcribe"},
});

struct Form {
  std::string_view model;
  std::optional<std::string_view> file;
  const Format* format = kFormats.data();
  TaskOptions options;
};

// A form has only text.
Parameter Typed(std::string_view text) {
  if (int64_t whole = 0; absl::SimpleAtoi(text, &whole)) return whole;
  if (double real = 0; absl::SimpleAtod(text, &real)) return real;
  return text;
}

absl::Status ReadField(const FormField& field, Form& form) {
  const std::string_view name = absl::StripSuffix(field.name, "[]");
  const std::string_view value = absl::StripAsciiWhitespace(field.content);
  if (name == "file") {
    if (form.file) return Invalid(R"(the form has two fields "file"; send one file at a time)");
    form.file = field.content;
  } else if (value.empty() || name == "user") {
    return absl::OkStatus();
  } else if (name == "model") {
    form.model = WithoutOrganization(value);
  } else if (name == "response_format") {
    form.format = std::ranges::find(kFormats, value, &Format::name);
    if (form.format == kFormats.end()) {
      return Invalid(R"("response_format" is %s; expected json, text, srt, vtt or verbose_json)",
                     Quoted(value));
    }
  } else if (const auto* fixed = std::ranges::find(kFixedFields, name, &FixedField::first);
             fixed != kFixedFields.end()) {
    if (!absl::EqualsIgnoreCase(value, fixed->second)) {
      return Invalid("%s is %s, but onnxd supports only %s for transcription", Quoted(name),
                     Quoted(value), Quoted(fixed->second));
    }
  } else if (!form.options.Set(name, name == "prompt" ? Parameter(value) : Typed(value))) {
    return Invalid("the field %s is not supported", Quoted(field.name));
  }
  return absl::OkStatus();
}

absl::StatusOr<Form> ReadForm(const Call& call) {
  ASSIGN_OR_RETURN(const std::vector<FormField> fields,
                   SplitForm(call.request.Header("Content-Type"), call.body));
  Form form;
  for (const FormField& field : fields) RETURN_IF_ERROR(ReadField(field, form));
  if (!form.file) return Invalid(R"(the form has no field "file")");
  return form;
}

// Generation's options are in an object of their own, under either of two names.
absl::Status ReadHubParameters(const JsonValue& parameters, bool nested, TaskOptions& options) {
  const auto* members = parameters.As<JsonValue::Object>();
  if (members == nullptr) return Invalid("expected an object, but got %s", parameters.KindName());
  for (const auto& [key, value] : *members) {
    if (value.As<std::nullptr_t>() != nullptr) continue;
    if (!nested && (key == "generation_parameters" || key == "generate_kwargs")) {
      RETURN_IF_ERROR(ReadHubParameters(value, /*nested=*/true, options));
    } else if (key == "task" && value.As<std::string>() != nullptr &&
               *value.As<std::string>() == "transcribe") {
      continue;
    } else if (key == "stream" || !options.Set(key, value)) {
      return Invalid("the parameter %s is not supported for transcription", Quoted(key));
    }
  }
  return absl::OkStatus();
}

}  // namespace

void OpenAiTranscription(Call& call, const Respond& respond) {
  absl::StatusOr<Form> form = ReadForm(call);
  if (!form.ok()) return respond(ErrorResponse(form.status()));
  const Respond with_type = [respond, type = form->format->content_type](HttpResponse response) {
    if (response.status == 200) response.content_type = type;
    respond(std::move(response));
  };
  const auto decode = [format = form->format, options = form->options](
                          const TaskCall& task_call,
                          InferRequest& request) -> absl::StatusOr<TaskReply> {
    request.task = options;
    RETURN_IF_ERROR(AddInput(kAudioInput, {task_call.file}, request));
    AskFor(format->has_segments, request);
    return ReplyWriter(format->write);
  };
  ServeFile(call, with_type, kTranscriber, decode, form->model, *form->file);
}

absl::StatusOr<ReplyWriter> DecodeHubTranscription(const TaskCall& call, InferRequest& request) {
  std::string_view file = call.file;
  if (file.empty()) {
    ASSIGN_OR_RETURN(const std::string* text, call.body.Required<std::string>("inputs"));
    file = *text;
    request.task.base64_files = true;
  }
  if (const JsonValue* parameters = call.body.Find("parameters"))
    RETURN_IF_ERROR(ReadHubParameters(*parameters, /*nested=*/false, request.task));
  RETURN_IF_ERROR(AddInput(kAudioInput, {file}, request));
  const bool has_chunks = request.task.generation.timestamps;
  AskFor(has_chunks, request);
  return has_chunks ? WriteChunks : WriteJson;
}

}  // namespace onnxd::rest
