#include "server/api/proto_json.h"

#include <google/protobuf/reflection.h>

#include <map>

#include "absl/strings/str_cat.h"

namespace onnxd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr int kSingular = -1;

// Writes item `index` of a repeated field or, with kSingular, the value of any other field.
void WriteValue(const Message& message, const FieldDescriptor* field, int index, JsonWriter& json,
                const FieldDescriptor* omitted) {
  const google::protobuf::Reflection& from = *message.GetReflection();
#define ONNXD_GET(Type)                                \
  (index == kSingular ? from.Get##Type(message, field) \
                      : from.GetRepeated##Type(message, field, index))
  // clang-format off
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32: json.Int(ONNXD_GET(Int32)); break;
    case FieldDescriptor::CPPTYPE_INT64: json.Int(ONNXD_GET(Int64)); break;
    case FieldDescriptor::CPPTYPE_UINT32: json.Uint(ONNXD_GET(UInt32)); break;
    case FieldDescriptor::CPPTYPE_UINT64: json.Uint(ONNXD_GET(UInt64)); break;
    case FieldDescriptor::CPPTYPE_FLOAT: json.Float(ONNXD_GET(Float)); break;
    case FieldDescriptor::CPPTYPE_DOUBLE: json.Double(ONNXD_GET(Double)); break;
    case FieldDescriptor::CPPTYPE_BOOL: json.Bool(ONNXD_GET(Bool)); break;
    case FieldDescriptor::CPPTYPE_ENUM: json.String(ONNXD_GET(Enum)->name()); break;
    case FieldDescriptor::CPPTYPE_STRING: json.String(ONNXD_GET(String)); break;
    case FieldDescriptor::CPPTYPE_MESSAGE:
      WriteMembers(ONNXD_GET(Message), json.BeginObject(), omitted);
      json.EndObject();
      break;
  }
    // clang-format on
#undef ONNXD_GET
}

// The keys are strings or uint64.
void WriteMap(const Message& message, const FieldDescriptor* field, JsonWriter& json,
              const FieldDescriptor* omitted) {
  const google::protobuf::Reflection& from = *message.GetReflection();
  const FieldDescriptor* key = field->message_type()->map_key();
  std::map<std::string, const Message*> sorted;
  for (int i = 0; i < from.FieldSize(message, field); ++i) {
    const Message& entry = from.GetRepeatedMessage(message, field, i);
    sorted.emplace(key->cpp_type() == FieldDescriptor::CPPTYPE_STRING
                       ? entry.GetReflection()->GetString(entry, key)
                       : absl::StrCat(entry.GetReflection()->GetUInt64(entry, key)),
                   &entry);
  }
  json.BeginObject();
  for (const auto& [name, entry] : sorted) {
    WriteValue(*entry, field->message_type()->map_value(), kSingular, json.Key(name), omitted);
  }
  json.EndObject();
}

}  // namespace

void WriteMembers(const Message& message, JsonWriter& json, const FieldDescriptor* omitted) {
  const google::protobuf::Reflection& from = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (field == omitted || (field->has_presence() && !from.HasField(message, field))) continue;
    json.Key(field->name());
    if (field->is_map()) {
      WriteMap(message, field, json, omitted);
    } else if (field->is_repeated()) {
      json.BeginArray();
      for (int item = 0; item < from.FieldSize(message, field); ++item) {
        WriteValue(message, field, item, json, omitted);
      }
      json.EndArray();
    } else {
      WriteValue(message, field, kSingular, json, omitted);
    }
  }
}

std::string ToJson(const Message& message) {
  JsonWriter json;
  WriteMembers(message, json.BeginObject());
  return json.EndObject().Take();
}

}  // namespace onnxd
