// Runs a tokenizer for the tests that are written in Python. It reads one JSON request a line, and
// writes one JSON reply a line; see tests/support/tokenizer.py.
#include <chrono>
#include <ctime>
#include <fstream>
#include <iostream>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/processors/text/tokenizer.h"

namespace onnxd {
namespace {

// Texts travel in hexadecimal, so that they can hold any bytes.
std::string Bytes(const JsonValue& hex) {
  std::string bytes;
  return absl::HexStringToBytes(*hex.As<std::string>(), &bytes) ? bytes : "";
}

std::string Hex(std::string_view bytes) {
  return absl::StrCat("\"", absl::BytesToHexString(bytes), "\"");
}

int64_t CpuNanoseconds() { return std::clock() * (1'000'000'000 / CLOCKS_PER_SEC); }

class Driver {
 public:
  absl::StatusOr<std::string> Answer(std::string line) {
    ASSIGN_OR_RETURN(const JsonTree tree, ParseJsonFile(std::move(line)));
    const JsonValue& request = tree.root;
    if (request.Find("path") != nullptr) return Load(request);
    if (tokenizer_ == nullptr) return Invalid("no tokenizer is loaded");
    return request.Find("ids") != nullptr ? Decode(request) : Encode(request);
  }

 private:
  absl::StatusOr<std::string> Load(const JsonValue& request) {
    tokenizer_ = nullptr;
    ASSIGN_OR_RETURN(const int64_t budget, request.Get("memory_budget", MemoryBudget()));
    SetMemoryBudget(budget);
    const int64_t before = MemoryInUse();
    const int64_t start = CpuNanoseconds();
    std::stringstream content;
    content << std::ifstream(*request.Find("path")->As<std::string>()).rdbuf();
    if (const JsonValue* config = request.Find("bert_config")) {
      ASSIGN_OR_RETURN(tokenizer_, MakeBertTokenizer(content.view(), *config));
    } else {
      ASSIGN_OR_RETURN(const JsonTree file, ParseJsonFile(std::move(content).str()));
      ASSIGN_OR_RETURN(tokenizer_, MakeTokenizer(file.root));
    }
    return absl::StrFormat(R"({"size":%d,"unknown_id":%d,"bytes":%d,"nanoseconds":%d})",
                           tokenizer_->vocabulary_size(), tokenizer_->unknown_id().value_or(-1),
                           MemoryInUse() - before, CpuNanoseconds() - start);
  }

  absl::StatusOr<std::string> Decode(const JsonValue& request) const {
    std::vector<std::string_view> tokens;
    for (const JsonValue& id : *request.Find("ids")->As<JsonValue::Array>()) {
      tokens.push_back(tokenizer_->TokenText(static_cast<int32_t>(*id.As<int64_t>())));
    }
    return absl::StrCat(R"({"text":)", Hex(tokenizer_->Join(tokens)), "}");
  }

  absl::StatusOr<std::string> Encode(const JsonValue& request) const {
    const std::string text = Bytes(*request.Find("text"));
    std::optional<std::string> pair;
    if (const JsonValue* member = request.Find("pair")) pair = Bytes(*member);
    EncodeOptions options;
    ASSIGN_OR_RETURN(options.add_special_tokens, request.Get("add_special_tokens", true));
    ASSIGN_OR_RETURN(options.max_tokens, request.Get<int64_t>("max_tokens", 0));
    ASSIGN_OR_RETURN(options.truncate_left, request.Get("truncate_left", false));
    ASSIGN_OR_RETURN(const int64_t repeat, request.Get<int64_t>("repeat", 1));
    const int64_t start = CpuNanoseconds();
    if (const JsonValue* timeout = request.Find("timeout_ms")) {
      options.control.deadline =
          RunControl::Clock::now() + std::chrono::milliseconds(*timeout->As<int64_t>());
    }
    Encoding encoding;
    for (int64_t i = 0; i < repeat; ++i) {
      ASSIGN_OR_RETURN(encoding, tokenizer_->Encode(text, pair, options));
    }
    const int64_t elapsed = CpuNanoseconds() - start;
    std::string reply = absl::StrCat(R"({"nanoseconds":)", elapsed, R"(,"full_length":)",
                                     encoding.full_length, R"(,"tokens":[)");
    for (const Token& token : encoding.tokens) {
      absl::StrAppend(&reply, reply.ends_with('[') ? "[" : ",[", token.id, ",", token.type_id, ",",
                      token.begin, ",", token.end, token.special ? ",1]" : ",0]");
    }
    return reply + "]}";
  }

  std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace
}  // namespace onnxd

int main() {
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  onnxd::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<std::string> reply = driver.Answer(line);
    if (reply.ok()) {
      std::cout << *reply << '\n';
    } else {
      std::cout << R"({"error":)" << onnxd::Hex(reply.status().ToString()) << "}\n";
    }
  }
}
