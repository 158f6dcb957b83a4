// The "normalizer" of tokenizer.json, which rewrites text before it is split.
#pragma once

#include <functional>
#include <vector>

#include "server/processors/text/base/aligned_text.h"
#include "server/processors/text/base/components.h"

namespace onnxd::tokenizing {

class Normalizer {
 public:
  // Takes text that is not empty. Returns a view of `out`, or of `in` if it has nothing to write.
  using Step = std::function<AlignedView(AlignedView in, AlignedText& out)>;

  struct Buffers {
    explicit Buffers(WorkBudget& budget) : first(budget), second(budget) {}

    AlignedText first;
    AlignedText second;
  };

  Normalizer(const JsonValue& file, Problems& problems);

  // The result points into `text` or `buffers`.
  AlignedView Apply(AlignedView text, Buffers& buffers) const;

 private:
  absl::Status Add(std::string_view type, const JsonValue& component);
  absl::Status AddBert(const JsonValue& component);
  // A string of any length from the component, counted against the budget.
  absl::StatusOr<std::string> KeepString(const JsonValue& component, std::string_view key);

  std::vector<Step> steps_;
  std::vector<Reservation> memory_;
};

}  // namespace onnxd::tokenizing
