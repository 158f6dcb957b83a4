// All that a text job needs of its model, but for the decoder.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/processors/chat/chat_template.h"
#include "server/processors/sampling/json_mask.h"
#include "server/processors/text/tokenizer.h"
#include "server/servables/generation/generation_config.h"
#include "server/servables/generation/generator_folder.h"

namespace onnxd {

// Thread-safe.
class LanguageModel {
 public:
  // Usable only if the folder's files are ok() afterwards.
  explicit LanguageModel(const GeneratorFolder& folder);

  const Tokenizer& tokenizer() const { return *tokenizer_; }
  const GenerationConfig& config() const { return config_; }
  // Or the error for a request with messages.
  const absl::StatusOr<std::unique_ptr<ChatTemplate>>& chat() const { return chat_; }
  // The number of logits, which may differ from the number of the tokenizer's tokens.
  int64_t vocabulary_size() const { return vocabulary_size_; }

  // Made when it is first asked for, which takes some tens of milliseconds.
  absl::StatusOr<const JsonMask*> GetJsonMask(const RunControl& control) const;

 private:
  int64_t vocabulary_size_;
  std::unique_ptr<Tokenizer> tokenizer_;
  GenerationConfig config_;
  absl::StatusOr<std::unique_ptr<ChatTemplate>> chat_;

  mutable absl::Mutex mutex_;
  mutable std::unique_ptr<JsonMask> json_mask_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
