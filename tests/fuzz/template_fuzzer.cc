// An input is a chat template and, after a zero byte, the messages as JSON. The template must
// render them or be refused, within its limits.
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "server/processors/chat/chat_template.h"
#include "server/processors/text/base/unicode.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

constexpr int64_t kMaxPromptBytes = 16 << 10;
constexpr std::string_view kUsualMessages =
    R"([{"role": "user", "content": " Olá\n"}, {"role": "assistant", "content": "Hi"}])";

void Try(std::string_view input) {
  const std::vector<std::string_view> parts = absl::StrSplit(input, absl::MaxSplits('\0', 1));
  const auto chat = ParseChatTemplate(parts[0], {{"bos_token", "<s>"}, {"eos_token", "</s>"}});
  RequireNotInternal(chat.status());
  const absl::StatusOr<JsonTree> messages =
      ParseJsonFile(std::string(parts.size() == 2 ? parts[1] : kUsualMessages));
  if (!chat.ok() || !messages.ok()) return;
  const absl::StatusOr<std::string> prompt = (*chat)->Render(messages->root, kMaxPromptBytes, {});
  RequireNotInternal(prompt.status());
  if (!prompt.ok()) return;
  Require(std::ssize(*prompt) <= kMaxPromptBytes, "a prompt keeps to its limit");
  Require(tokenizing::ValidUtf8Prefix(*prompt) == prompt->size(), "a prompt is UTF-8");
}

}  // namespace
}  // namespace onnxd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onnxd::SetMemoryBudget(onnxd::fuzz::kMemoryBudget);
  onnxd::fuzz::Try(onnxd::fuzz::AsText(data, size));
  onnxd::fuzz::Require(onnxd::MemoryInUse() == 0, "all memory is given back");
  return 0;
}
