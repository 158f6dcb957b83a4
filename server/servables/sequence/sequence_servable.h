// Serves a stateful model: adds a sequence's control inputs and states to each request for the
// graph, and takes the next states out of the reply. api/sequence_router.h keeps the states, and
// sends a sequence's requests one at a time.
#pragma once

#include <memory>

#include "server/servables/sequence/sequence_plan.h"
#include "server/servables/servable.h"

namespace onnxd {

std::shared_ptr<Servable> MakeSequenceServable(std::string name, SequencePlan plan,
                                               std::shared_ptr<Servable> graph);

}  // namespace onnxd
