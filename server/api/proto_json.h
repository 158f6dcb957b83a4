// Protobuf messages as JSON, through reflection. Fields keep their names and their order of
// declaration, defaults are printed, and maps are sorted by key. Protobuf's own printer is not
// used, because it puts 64-bit numbers in quotes, which Triton's clients reject.
#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "server/common/json_writer.h"

namespace onnxd {

std::string ToJson(const google::protobuf::Message& message);

// Writes the fields into an object that is already open. `omitted` is left out at any depth.
void WriteMembers(const google::protobuf::Message& message, JsonWriter& json,
                  const google::protobuf::FieldDescriptor* omitted = nullptr);

}  // namespace onnxd
