// `:predict` for a graph, whose inputs are the columns of a table.
#pragma once

#include "server/http/routes/call.h"

namespace onnxd::rest {

// Reads JSON or CSV from the body, runs the rows in as many runs as the model's batch size needs,
// and responds. Each run counts as one request in the model's statistics.
void PredictTable(const ModelVersionPtr& model, Call& call, const Respond& respond);

}  // namespace onnxd::rest
