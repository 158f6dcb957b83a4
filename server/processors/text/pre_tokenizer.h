// The "pre_tokenizer" of tokenizer.json, which cuts normalized text into words.
#pragma once

#include <functional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "server/processors/text/base/aligned_text.h"
#include "server/processors/text/base/components.h"

namespace onnxd::tokenizing {

// The view is valid only during the call.
using WordSink = absl::FunctionRef<void(AlignedView)>;

// Each piece goes through all the steps before the next is cut, so no list of words is ever held.
class PreTokenizer {
 public:
  // Takes text that is not empty. It may write to `buffer`, which is its own.
  using Step = std::function<void(AlignedView in, AlignedText& buffer, WordSink next)>;
  using Buffers = absl::InlinedVector<AlignedText, 4>;

  PreTokenizer(const JsonValue& file, Problems& problems);

  Buffers MakeBuffers(WorkBudget& budget) const;
  // No word is empty.
  void Split(AlignedView text, Buffers& buffers, WordSink sink) const {
    Run(0, text, buffers, sink);
  }

 private:
  absl::Status Add(std::string_view type, const JsonValue& component);
  absl::Status AddByteLevel(const JsonValue& component);
  absl::Status AddMetaspace(const JsonValue& component);
  void Run(size_t step, AlignedView text, Buffers& buffers, WordSink sink) const;

  std::vector<Step> steps_;
};

}  // namespace onnxd::tokenizing
