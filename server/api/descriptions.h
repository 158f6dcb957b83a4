// A loaded version, described in the messages of inference.proto.
#pragma once

#include "server/lifecycle/model_version.h"

namespace inference {
class ModelConfig;
class ModelMetadataResponse;
class ModelStatistics;
class ServerMetadataResponse;
}  // namespace inference

namespace onnxd {

void DescribeServer(inference::ServerMetadataResponse& out);

// Fills in all of the model metadata except the list of versions.
void DescribeTensors(const ModelVersion& version, inference::ModelMetadataResponse& out);

// A ZipMap output's labels are the parameter "class_labels.<output>", as a JSON array.
void DescribeConfig(const ModelVersion& version, inference::ModelConfig& out);

void DescribeStatistics(const ModelVersion& version, inference::ModelStatistics& out);

}  // namespace onnxd
