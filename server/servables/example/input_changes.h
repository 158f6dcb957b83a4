// The changes that a search tries on inputs that a model has refused.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "server/servables/example/made_up_input.h"

namespace onnxd {

struct RefusedInputs {
  // One for each input.
  std::span<const ValueSpec> specs;
  const std::map<std::string, ComparedValues>& compared;
  MadeUpInputs inputs;
  std::string error;
};

// Takes a changed copy of the inputs. Returns false to get no more.
using TakeChange = absl::FunctionRef<bool(const MadeUpInputs&)>;

// The few changes that most often help: the sizes that the error names, and other values.
void ForEachLikelyChange(const RefusedInputs& refused, TakeChange take);
// Each of the sizes that are common in models, for each group of dynamic dimensions.
void ForEachCommonSize(const RefusedInputs& refused, TakeChange take);

}  // namespace onnxd
