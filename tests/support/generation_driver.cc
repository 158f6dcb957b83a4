// Runs chat templates, the sampler, the JSON mask and the text stream for the tests that are
// written in Python. It reads one JSON request a line, and writes one JSON reply a line; see
// tests/support/generation_driver.py.
#include <cmath>
#include <ctime>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "engine/base/status.h"
#include "server/common/json_writer.h"
#include "server/processors/chat/chat_template.h"
#include "server/processors/sampling/json_mask.h"
#include "server/processors/sampling/sampler.h"
#include "server/processors/sampling/text_stream.h"

namespace onnxd {
namespace {

template <typename T>
std::vector<T> ListOf(const JsonValue& request, std::string_view key) {
  std::vector<T> list;
  const JsonValue* member = request.Find(key);
  if (member == nullptr) return list;
  for (const JsonValue& item : *member->As<JsonValue::Array>()) {
    if constexpr (std::is_arithmetic_v<T>) {
      list.push_back(static_cast<T>(item.Number().value_or(0)));
    } else {
      list.push_back(*item.As<T>());
    }
  }
  return list;
}

template <typename T>
T NumberOr(const JsonValue& request, std::string_view key, T fallback) {
  return static_cast<T>(request.GetNumber(key, static_cast<double>(fallback)).value_or(0));
}

absl::Status Render(const JsonValue& request, JsonWriter& reply) {
  ASSIGN_OR_RETURN(const auto chat,
                   ParseChatTemplate(*request.Find("template")->As<std::string>(),
                                     {{"bos_token", "<s>"}, {"eos_token", "</s>"}}));
  RunControl control;
  if (request.Find("late") != nullptr) control.deadline = RunControl::Clock::now();
  ASSIGN_OR_RETURN(const std::string prompt,
                   chat->Render(*request.Find("messages"),
                                NumberOr<int64_t>(request, "max_bytes", 1 << 20), control));
  reply.Key("text").String(prompt);
  return absl::OkStatus();
}

// Chooses `draws` tokens, each from the same logits.
absl::Status Sample(const JsonValue& request, JsonWriter& reply) {
  const SamplingOptions options = {
      .repetition_penalty = NumberOr(request, "repetition_penalty", 1.0),
      .frequency_penalty = NumberOr(request, "frequency_penalty", 0.0),
      .presence_penalty = NumberOr(request, "presence_penalty", 0.0),
      .temperature = NumberOr(request, "temperature", 0.0),
      .top_k = NumberOr<int64_t>(request, "top_k", 0),
      .top_p = NumberOr(request, "top_p", 1.0),
      .min_p = NumberOr(request, "min_p", 0.0),
      .seed = NumberOr<uint64_t>(request, "seed", 0),
  };
  const std::vector<float> logits = ListOf<float>(request, "logits");
  Sampler sampler(options, ListOf<int32_t>(request, "prompt"));
  std::vector<int32_t> ids(NumberOr<size_t>(request, "draws", 1));
  std::vector<float> scratch;
  const std::clock_t start = std::clock();
  for (int32_t& id : ids) {
    scratch = logits;
    ASSIGN_OR_RETURN(id, sampler.Choose(scratch));
  }
  reply.Key("seconds").Double(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  reply.Key("ids").Ints(ids);
  LogSoftmax(logits, scratch);
  reply.Key("likeliest").BeginArray();
  for (const int32_t id : Likeliest(scratch, NumberOr<int64_t>(request, "logprobs", 0))) {
    reply.BeginArray().Int(id).Float(scratch[id]).EndArray();
  }
  reply.EndArray();
  return absl::OkStatus();
}

class Driver {
 public:
  absl::Status Answer(std::string line, JsonWriter& reply) {
    ASSIGN_OR_RETURN(const JsonTree tree, ParseJsonFile(std::move(line)));
    const JsonValue& request = tree.root;
    if (const JsonValue* budget = request.Find("memory_budget")) {
      SetMemoryBudget(*budget->As<int64_t>());
    }
    if (request.Find("template") != nullptr) return Render(request, reply);
    if (request.Find("logits") != nullptr) return Sample(request, reply);
    if (const JsonValue* file = request.Find("tokenizer")) {
      ASSIGN_OR_RETURN(tokenizer_, MakeTokenizer(*file));
      ASSIGN_OR_RETURN(mask_, JsonMask::Make(*tokenizer_, tokenizer_->vocabulary_size(),
                                             ListOf<int32_t>(request, "end_tokens"), {}));
      return absl::OkStatus();
    }
    if (mask_ == nullptr) return Invalid("no tokenizer is loaded");
    if (request.Find("ids") != nullptr) return Stream(request, reply);
    if (request.Find("json") != nullptr) return Mask(request, reply);
    return WriteJson(request, reply);
  }

 private:
  // Gives a piece for each token, and one for the end.
  absl::Status Stream(const JsonValue& request, JsonWriter& reply) const {
    const std::vector<std::string> stop = ListOf<std::string>(request, "stop");
    std::optional<int32_t> previous;
    if (request.Find("previous") != nullptr) previous = NumberOr(request, "previous", 0);
    TextStream stream(*tokenizer_, stop, previous);
    reply.Key("pieces").BeginArray();
    for (const int32_t id : ListOf<int32_t>(request, "ids")) {
      stream.Add(id);
      reply.String(stream.Take());
    }
    stream.Finish();
    reply.String(stream.Take()).EndArray().Key("stopped").Bool(stream.stopped());
    return absl::OkStatus();
  }

  // Gives the tokens that may follow some bytes.
  absl::Status Mask(const JsonValue& request, JsonWriter& reply) const {
    JsonPrefix prefix;
    for (const uint8_t byte : ListOf<uint8_t>(request, "json")) {
      if (!prefix.Add(static_cast<char>(byte))) return Invalid("it does not begin an object");
    }
    std::vector<float> logits(tokenizer_->vocabulary_size());
    const std::clock_t start = std::clock();
    mask_->Apply(prefix, logits);
    reply.Key("seconds").Double(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    reply.Key("complete").Bool(prefix.complete()).Key("allowed").BeginArray();
    for (int64_t id = 0; id < std::ssize(logits); ++id) {
      if (std::isfinite(logits[id])) reply.Int(id);
    }
    reply.EndArray();
    return absl::OkStatus();
  }

  // Samples from fixed logits under the mask, until the object is complete.
  absl::Status WriteJson(const JsonValue& request, JsonWriter& reply) const {
    constexpr int kMaxTokens = 500;
    const std::vector<float> bias = ListOf<float>(request, "bias");
    Sampler sampler({.temperature = 1, .seed = NumberOr<uint64_t>(request, "seed", 0)}, {});
    JsonPrefix prefix;
    reply.Key("ids").BeginArray();
    for (int i = 0; i < kMaxTokens && !prefix.complete(); ++i) {
      std::vector<float> logits = bias;
      mask_->Apply(prefix, logits);
      ASSIGN_OR_RETURN(const int32_t id, sampler.Choose(logits));
      prefix.Add(mask_->Bytes(id));
      reply.Int(id);
    }
    reply.EndArray().Key("complete").Bool(prefix.complete());
    return absl::OkStatus();
  }

  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<JsonMask> mask_;
};

}  // namespace
}  // namespace onnxd

int main() {
  std::ios::sync_with_stdio(false);
  onnxd::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    onnxd::JsonWriter reply;
    const absl::Status status = driver.Answer(line, reply.BeginObject());
    if (!status.ok()) {
      reply = {};
      reply.BeginObject().Key("error").String(status.ToString());
    }
    std::cout << reply.EndObject().text() << '\n';
  }
}
