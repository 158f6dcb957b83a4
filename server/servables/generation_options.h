// What a request may choose about generation and transcription. docs/generation.md lists it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace onnxd {

// A nullopt field leaves the choice to the model's generation_config.json.
struct GenerationOptions {
  // Whether the reply comes in pieces, through ReplySink::Send.
  bool stream = false;
  std::optional<int64_t> max_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  double frequency_penalty = 0;
  double presence_penalty = 0;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  bool ignore_eos = false;
  // If set, each token comes with its log probability, and with this many of the likeliest.
  std::optional<int64_t> logprobs;
  bool json_object = false;

  // For speech. An empty language is detected.
  std::string language;
  std::string prompt;
  bool timestamps = false;

  bool operator==(const GenerationOptions&) const = default;
};

}  // namespace onnxd
