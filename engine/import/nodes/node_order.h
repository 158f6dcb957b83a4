#pragma once

#include <onnx/onnx_pb.h>

#include <functional>
#include <vector>

#include "engine/import/finding_log.h"

namespace onnxd {

using NodeList = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

// The nodes' indices, each after those that it reads from, its subgraphs' reads included. Nodes
// that are already in order stay so. Any other order is a warning. A cycle is an error, and is cut
// so that all the nodes are still listed; `cut_values` receives the names at the cuts.
std::vector<int> OrderNodes(const NodeList& nodes, const std::function<Place(int)>& place_of,
                            FindingLog& log, std::vector<std::string>& cut_values);

}  // namespace onnxd
