// Owns the values of one rendering, and bounds its time, depth and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/status.h"
#include "engine/graph/run_context.h"
#include "server/processors/chat/value.h"

namespace onnxd::jinja {

// The first failure sticks, and every later step is denied. So a function that fails just returns
// some value, loops stop when Step gives false, and the caller reads status() once at the end.
class Runtime {
 public:
  // `control` must outlive this.
  Runtime(int64_t max_prompt_bytes, const RunControl& control);

  // Counts work, and checks the deadline.
  bool Step(size_t steps = 1);
  // Counts a pass over this many bytes.
  bool Scan(size_t bytes);
  // Whether a string may be this long.
  bool AllowsText(size_t bytes);
  // Makes `holder` count at least `bytes`, with room to grow.
  bool Reserve(size_t bytes, Reservation& holder);

  // Containers live as long as the Runtime, so cycles and deep nesting need no care.
  List& NewList(List::Kind kind = List::Kind::kList);
  Dict& NewDict();
  bool Append(List& list, const Value& item);
  // Also replaces the value of a key that is there.
  bool Set(Dict& dict, const Value& key, const Value& value);

  // Each returns an undefined value.
  Value Fail(const absl::Status& status);
  template <typename... Args>
  Value Fail(const absl::FormatSpec<Args...>& format, const Args&... args) {
    return Fail(Invalid("line %d: %s", line_, absl::StrFormat(format, args...)));
  }
  Value FailForLength();

  void set_line(int line) { line_ = line; }
  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

  // One step, and one level of recursion while it lives. Test ok() after making it.
  class Level {
   public:
    explicit Level(Runtime& runtime);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --runtime_.depth_; }

   private:
    Runtime& runtime_;
  };

 private:
  const RunControl& control_;
  const size_t max_prompt_bytes_;
  const size_t bytes_per_step_;
  size_t steps_ = 0;
  size_t next_check_ = 0;
  size_t scanned_bytes_ = 0;
  int depth_ = 0;
  int line_ = 1;
  absl::Status status_;
  Reservation containers_memory_;
  std::deque<List> lists_;
  std::deque<Dict> dicts_;
};

// Builds a string within the Runtime's limits.
class TextBuilder {
 public:
  explicit TextBuilder(Runtime& runtime) : runtime_(runtime) {}

  Runtime& runtime() const { return runtime_; }
  bool Add(std::string_view text);
  bool AddCharacter(char32_t c);
  Value Finish();
  std::string Take() { return std::move(text_); }

 private:
  Runtime& runtime_;
  std::string text_;
  Reservation memory_;
};

}  // namespace onnxd::jinja
