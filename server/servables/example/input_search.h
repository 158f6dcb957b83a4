// Finds inputs that a model accepts, by trying them. Examples and benchmarks use it.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/servables/example/made_up_input.h"
#include "server/store/files.h"

namespace onnxd {

// Where the search looks for leads. Either path may be empty.
struct InputLeads {
  Path graph;
  // The folder that may have test_data_set_N, whose files are numbered as `graph_inputs`.
  Path samples_folder;
  std::span<const ValueSpec> graph_inputs;
};

struct FoundInputs {
  MadeUpInputs inputs;
  // If this is not OK, `inputs` are a guess. It is INVALID_ARGUMENT, with the model's first error,
  // if the search has run out of ideas, and DEADLINE_EXCEEDED if it has run out of time.
  absl::Status status;
};

using TryInputs = absl::FunctionRef<absl::Status(std::vector<NamedValue>, const RunControl&)>;

// Gives one input for each spec. It starts with GuessInputs, and ends at the first inputs that
// `run` accepts, or after 5 seconds.
FoundInputs SearchInputs(std::span<const ValueSpec> specs, const InputLeads& leads,
                         RunControl control, TryInputs run);

// SearchInputs for the required inputs of `model`, run on this thread. `specs` may stand in for the
// model's own, to fix some shapes. Floats are random where any will do, since kernels may skip
// zeros. If the model accepts nothing the result is a guess, and running it gives the reason.
absl::StatusOr<std::vector<NamedValue>> MakeUpInputs(const Model& model,
                                                     const InputLeads& leads = {},
                                                     std::span<const ValueSpec> specs = {});

}  // namespace onnxd
