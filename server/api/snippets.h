// Ready-made calls to a model, with zeros for its inputs.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/report.h"

namespace onnxd {

// How a client reaches the server's REST port.
struct Endpoint {
  // Empty if there is no such port.
  std::string address = "127.0.0.1:8000";
  bool tls = false;
  // The snippets then send $ONNXD_INFERENCE_TOKEN.
  bool token = false;
};

struct ExampleInput {
  const ValueSpec* spec;
  Shape shape;
};

// The inputs that a request must have, with sizes that most models take where the graph leaves them
// free: one row, 224 pixels a side, and otherwise 16.
std::vector<ExampleInput> ExampleInputs(std::span<const ValueSpec> inputs);

// Both are empty if the protocol cannot carry one of the inputs.
std::string CurlSnippet(std::string_view model, std::span<const ValueSpec> inputs,
                        const Endpoint& endpoint);
std::string PythonSnippet(std::string_view model, std::span<const ValueSpec> inputs,
                          const Endpoint& endpoint);

// One word for a POSIX shell.
std::string ShellWord(std::string_view text);

}  // namespace onnxd
