// `onnxd infer` for a model that generates text or transcribes speech.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "server/cli/client.h"

namespace onnxd {

// Whether a task with these inputs answers with text.
bool AnswersWithText(std::span<const std::string> task_inputs);

// If the model has a chat template, turns the input `text` into a conversation of one question.
absl::Status AskAsChat(std::span<const std::string> task_inputs, InferRequest& request);

// Prints the text as it comes. Ending the process closes the connection, which cancels the request.
absl::Status PrintGeneratedText(Client& client, const InferRequest& request);

}  // namespace onnxd
