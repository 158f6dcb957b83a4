#include "server/processors/chat/runtime.h"

#include <utf8proc.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "server/processors/chat/operators.h"

namespace onnxd::jinja {
namespace {

constexpr size_t kMaxSteps = 1'000'000;
constexpr size_t kStepsBetweenChecks = 1024;
constexpr int kMaxDepth = 400;
// The steps allow for passing over the longest prompt this many times.
constexpr size_t kMaxPasses = 256;
// A string may be longer than the prompt, since a template may drop parts of the messages.
constexpr size_t kMaxGrowth = 8;
// The limits treat a shorter maximum as this one.
constexpr size_t kLeastPromptBytes = 1 << 20;
constexpr size_t kStringOverheadBytes = 96;

}  // namespace

Runtime::Runtime(int64_t max_prompt_bytes, const RunControl& control)
    : control_(control),
      max_prompt_bytes_(max_prompt_bytes),
      bytes_per_step_(std::max(max_prompt_bytes_, kLeastPromptBytes) / kMaxSteps * kMaxPasses) {}

bool Runtime::Step(size_t steps) {
  steps_ += steps;
  if (steps_ >= next_check_ && ok()) {
    next_check_ = steps_ + kStepsBetweenChecks;
    if (steps_ > kMaxSteps) Fail("the template takes more than %d steps", kMaxSteps);
    Fail(control_.Check());
  }
  return ok();
}

bool Runtime::Scan(size_t bytes) {
  scanned_bytes_ += bytes;
  if (scanned_bytes_ < bytes_per_step_) return ok();
  return Step(std::exchange(scanned_bytes_, 0) / bytes_per_step_);
}

bool Runtime::AllowsText(size_t bytes) {
  if (bytes / kMaxGrowth > std::max(max_prompt_bytes_, kLeastPromptBytes)) FailForLength();
  return ok();
}

bool Runtime::Reserve(size_t bytes, Reservation& holder) {
  if (!ok() || std::cmp_less_equal(bytes, holder.bytes())) return ok();
  holder = {};
  absl::StatusOr<Reservation> larger = Reservation::Make(static_cast<int64_t>(bytes + bytes / 2));
  Fail(larger.status());
  if (larger.ok()) holder = *std::move(larger);
  return ok();
}

List& Runtime::NewList(List::Kind kind) {
  Reserve((lists_.size() + dicts_.size() + 1) * sizeof(List), containers_memory_);
  return lists_.emplace_back(List{.kind = kind});
}

Dict& Runtime::NewDict() {
  Reserve((lists_.size() + dicts_.size() + 1) * sizeof(Dict), containers_memory_);
  return dicts_.emplace_back();
}

// A vector may take twice its size.
bool Runtime::Append(List& list, const Value& item) {
  if (!Scan(sizeof(Value)) || !Reserve(2 * (list.items.size() + 1) * sizeof(Value), list.memory)) {
    return false;
  }
  list.items.push_back(item);
  return true;
}

bool Runtime::Set(Dict& dict, const Value& key, const Value& value) {
  for (auto& [other, stored] : dict.items) {
    if (!Equal(*this, key, other)) continue;
    stored = value;
    return ok();
  }
  if (!Reserve(4 * (dict.items.size() + 1) * sizeof(Value), dict.memory)) return false;
  dict.items.emplace_back(key, value);
  return true;
}

Value Runtime::Fail(const absl::Status& status) {
  status_.Update(status);
  return {};
}

Value Runtime::FailForLength() {
  return Fail(Invalid("the prompt has more than the %d bytes that --max-text-bytes allows",
                      max_prompt_bytes_));
}

Runtime::Level::Level(Runtime& runtime) : runtime_(runtime) {
  if (++runtime.depth_ > kMaxDepth) runtime.Fail("nested more than %d deep", kMaxDepth);
  runtime.Step();
}

bool TextBuilder::Add(std::string_view text) {
  const size_t size = text_.size() + text.size();
  if (!runtime_.AllowsText(size) || !runtime_.Scan(text.size() + 1) ||
      !runtime_.Reserve(2 * size + kStringOverheadBytes, memory_)) {
    return false;
  }
  text_ += text;
  return true;
}

bool TextBuilder::AddCharacter(char32_t c) {
  utf8proc_uint8_t bytes[4];
  const utf8proc_ssize_t size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), bytes);
  return Add({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)});
}

Value TextBuilder::Finish() {
  const auto owner =
      std::make_shared<std::pair<std::string, Reservation>>(std::move(text_), std::move(memory_));
  return {Text{owner->first, owner}};
}

}  // namespace onnxd::jinja
