// Example client calls (snippets) for a model, with zeros as inputs.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "engine/tensor/shape.h"
#include "server/api/report_proto.h"

namespace onnxd {

// How a client reaches the server's REST port.
struct Endpoint {
  // Empty if the REST port is off.
  std::string address = "127.0.0.1:8000";
  bool tls = false;
  // If set, the snippets send $ONNXD_INFERENCE_TOKEN.
  bool token = false;
};

// Gives a model's dynamic dimensions sizes that most models accept: 1 for the batch, 224 for the
// side of an image, and otherwise 16. Dimensions of one name get one size, across inputs.
class ExampleShapes {
 public:
  Shape For(bool has_rank, Dims shape, std::span<const std::string> dim_names);

 private:
  std::map<std::string, int64_t> named_sizes_;
};

// Both snippets are empty if the protocol cannot carry one of the inputs.
std::string CurlSnippet(std::string_view model, const ValueSpecProtos& inputs,
                        const Endpoint& endpoint);
std::string PythonSnippet(std::string_view model, const ValueSpecProtos& inputs,
                          const Endpoint& endpoint);

// A curl call for the task of that name. Empty if there is none.
std::string TaskSnippet(std::string_view model, std::string_view task, const Endpoint& endpoint);

// Quotes `text` as one word for a POSIX shell.
std::string ShellWord(std::string_view text);

}  // namespace onnxd
