#include "server/cli/generate.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/common/json_writer.h"

namespace onnxd {
namespace {

bool Has(std::span<const std::string> inputs, std::string_view name) {
  return std::ranges::find(inputs, name) != inputs.end();
}

// Like Printable, but line feeds and tabs stay.
std::string ForTerminal(std::string_view text) {
  std::string shown;
  for (size_t end = 0; (end = text.find_first_of("\n\t")) != std::string_view::npos;) {
    shown.append(Printable(text.substr(0, end))).push_back(text[end]);
    text.remove_prefix(end + 1);
  }
  return shown + Printable(text);
}

}  // namespace

bool AnswersWithText(std::span<const std::string> task_inputs) {
  return Has(task_inputs, kPromptInput) || Has(task_inputs, kAudioInput);
}

absl::Status AskAsChat(std::span<const std::string> task_inputs, InferRequest& request) {
  if (!Has(task_inputs, kMessagesInput)) return absl::OkStatus();
  for (auto& [name, value] : request.inputs) {
    if (name != kTextInput) continue;
    JsonWriter json;
    json.BeginArray().BeginObject().Key("role").String("user").Key("content");
    json.String(*value.tensor().data<std::string>()).EndObject().EndArray();
    ASSIGN_OR_RETURN(value, Tensor::Vector<std::string>(std::vector{json.Take()}));
    name = kMessagesInput;
  }
  return absl::OkStatus();
}

absl::Status PrintGeneratedText(Client& client, const InferRequest& request) {
  const bool is_terminal = isatty(STDOUT_FILENO) != 0;
  char last = '\n';
  absl::Status status = client.InferInPieces(request, [&](const Client::Answer& piece) {
    for (const auto& [name, value] : piece.outputs) {
      if (name != kGeneratedTextOutput || value.dtype() != DType::kString) continue;
      for (const std::string& text : value.tensor().values<std::string>()) {
        std::cout << (is_terminal ? ForTerminal(text) : text) << std::flush;
        if (!text.empty()) last = text.back();
      }
    }
  });
  if (last != '\n') std::cout << "\n" << std::flush;
  return status;
}

}  // namespace onnxd
