// A task: the steps before and after a graph that let it take texts or images.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/processors/text/tokenizer.h"
#include "server/servables/infer_request.h"
#include "server/servables/task_info.h"

namespace onnxd {

// One text, pair of texts or image of a request. Each goes to the graph as a request of its own,
// so none is padded, and the graph's queue decides which of them run together.
struct TaskItem {
  // The text or the file, which the request or `decoded` owns.
  std::string_view content;
  std::optional<std::string_view> pair;
  Tensor decoded;

  Encoding encoding;
  bool truncated = false;
  // How many tokens at the start belong to the prompt.
  int64_t prompt_tokens = 0;

  // Of the upright image.
  int64_t width = 0;
  int64_t height = 0;

  // Its part of each output, without the first axis.
  std::vector<Tensor> results;
};

// Immutable and thread-safe.
class Preprocessor {
 public:
  virtual ~Preprocessor() = default;

  // Tokenizes the text, or reads the image's header. A request's items are all examined before any
  // of them runs, so that a fault in the last one is reported at once.
  virtual absl::Status Examine(TaskItem& item, const TaskOptions& options,
                               const RunControl& control) const = 0;
  // Sets the item's one result to its tokens, in place of all other steps.
  virtual absl::Status ListTokens(TaskItem& item, const TaskOptions& options,
                                  const RunControl& control) const = 0;
  virtual absl::StatusOr<std::vector<NamedValue>> GraphInputs(TaskItem& item,
                                                              const RunControl& control) const = 0;
};

// Turns one of the graph's results into the task's. Immutable and thread-safe.
class Head {
 public:
  virtual ~Head() = default;

  virtual absl::Status CheckOptions(const TaskOptions& /*options*/) const {
    return absl::OkStatus();
  }
  // `outputs` are those of Task::graph_outputs, as float32. Gives TaskItem::results.
  virtual absl::StatusOr<std::vector<Tensor>> Apply(const TaskItem& item,
                                                    std::span<const Tensor> outputs,
                                                    const TaskOptions& options) const = 0;
};

struct Task {
  TaskInfo info;
  std::unique_ptr<Preprocessor> preprocessor;
  std::vector<std::string> graph_outputs;
  std::unique_ptr<Head> head;
};

}  // namespace onnxd
