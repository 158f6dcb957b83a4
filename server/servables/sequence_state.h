// What the server keeps for a sequence between its requests.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "engine/tensor/tensor.h"

namespace onnxd {

class EnsembleMembers;

// It is empty at the start of a sequence. Copies are cheap, since tensors are never written.
struct SequenceState {
  // How long the sequence may be idle. It stays 0 if no stateful model has answered.
  std::chrono::microseconds idle_limit{0};
  // For a stateful model: one for each of its config's states.
  std::vector<Tensor> tensors;
  // For an ensemble: the versions that the sequence began on, and the state of each step.
  std::shared_ptr<const EnsembleMembers> members;
  std::vector<SequenceState> steps;
};

}  // namespace onnxd
