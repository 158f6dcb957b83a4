// What clients and routes may know about a model's task.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/config/serving_config.h"
#include "server/config/task_settings.h"

namespace onnxd {

// The inputs of tasks, all BYTES.
inline constexpr std::string_view kTextInput = "text";
inline constexpr std::string_view kTextPairInput = "text_pair";
inline constexpr std::string_view kQueryInput = "query";
inline constexpr std::string_view kImageInput = "image";
inline constexpr std::string_view kAudioInput = "audio";
// Triton's name for a generator's "text".
inline constexpr std::string_view kPromptInput = "text_input";
// A conversation for the chat template, as the JSON array that OpenAI's clients send.
inline constexpr std::string_view kMessagesInput = "messages";

inline constexpr std::string_view kEmbeddingOutput = "embedding";
inline constexpr std::string_view kLabelOutput = "label";
inline constexpr std::string_view kScoreOutput = "score";
inline constexpr std::string_view kScoresOutput = "scores";
// These three hold a JSON array for each text or image. A request that asks for "tokens", which
// every text task has, runs no graph and can have no other output.
inline constexpr std::string_view kEntitiesOutput = "entities";
inline constexpr std::string_view kObjectsOutput = "objects";
inline constexpr std::string_view kTokensOutput = "tokens";
// Of generation and transcription, each BYTES [1]. In a stream each piece has only what is new, and
// only the last has a finish reason: "stop" or "length".
inline constexpr std::string_view kGeneratedTextOutput = "text_output";
inline constexpr std::string_view kFinishReasonOutput = "finish_reason";
// With GenerationOptions::logprobs: [{token, logprob, bytes, top_logprobs}], as OpenAI's chat has.
inline constexpr std::string_view kLogprobsOutput = "logprobs";
// Of speech: {language, duration, segments: [{id, start, end, text, tokens}]}.
inline constexpr std::string_view kTranscriptOutput = "transcript";

// A refusal names the server flag.
struct TaskLimits {
  // Texts or images in one request.
  int64_t max_inputs = 2048;
  int64_t max_text_bytes = 1 << 20;
  int64_t max_image_pixels = 64'000'000;
  int64_t max_audio_seconds = 7200;
  // The requests that one model generates for at once.
  int64_t max_sequences = 32;
};

constexpr bool TakesImages(TaskKind kind) {
  return kind == TaskKind::kImageClassification || kind == TaskKind::kObjectDetection;
}

struct TaskInfo {
  TaskKind kind = TaskKind::kNone;
  // Their first dimension counts the texts or images.
  std::vector<TensorConfig> inputs;
  std::vector<TensorConfig> outputs;
  std::vector<std::string> labels;
  // Empty if the graph pools by itself, in a way that no file names.
  std::vector<Pooling> pooling;
  // Of a text or a pair, special tokens included.
  int64_t max_tokens = 0;
  TaskLimits limits;
};

}  // namespace onnxd
