// A warning or an error about a model.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxd {

enum class Severity : uint8_t {
  kWarning,  // Violates the spec but is unambiguous. The model runs.
  kError,    // The model is refused.
};

// Every text is valid UTF-8 with no control characters, whatever the file holds.
struct Finding {
  Severity severity = Severity::kError;
  // Stable, such as "tensor-size-mismatch". Codes that start with "unsupported-" mean a valid model
  // that onnxd cannot run, those with "limit-" one that is too large for the settings, and all
  // others a malformed one.
  std::string code;
  // For people: `initializer "stem.weight"`.
  std::string place;
  // For programs: "graph.initializer[3]". Empty for the file as a whole.
  std::string path;
  // What was expected and what was found.
  std::string message;
  // For an error, what to do, if that is known. For a warning, how the model was interpreted.
  std::string advice;

  // "<place>: <message>. <Advice>."
  std::string ToString() const;
};

std::string_view SeverityName(Severity severity);

}  // namespace onnxd
