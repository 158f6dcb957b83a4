// What a folder's config files say about generating text.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/processors/sampling/sampler.h"
#include "server/servables/generation/generator_folder.h"
#include "server/servables/generation_options.h"

namespace onnxd {

// Each id is below the number of logits.
struct GenerationConfig {
  // Sorted.
  std::vector<int32_t> end_tokens;
  // Stands in for an empty prompt.
  std::optional<int32_t> begin_token;
  // What the decoder starts with, if the prompt goes to an encoder.
  std::vector<int32_t> decoder_prompt;
  // Tokens that are never chosen.
  std::vector<int32_t> suppressed_tokens;
  // For what a request leaves open.
  GenerationOptions defaults;

  // Draws a seed if the request has none.
  SamplingOptions SamplingFor(const GenerationOptions& request) const;
};

// `tokenizer_end` is the id of the tokenizer's eos_token, which ends a text too.
GenerationConfig ReadGenerationConfig(const GeneratorFolder& folder,
                                      std::optional<int32_t> tokenizer_end);

}  // namespace onnxd
