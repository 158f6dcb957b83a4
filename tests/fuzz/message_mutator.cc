#include "tests/fuzz/message_mutator.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace onnxd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

std::vector<const FieldDescriptor*> FieldsSetIn(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

template <typename T>
void Overwrite(std::string& bytes, size_t position, T value) {
  position -= position % sizeof(T);
  if (position + sizeof(T) <= bytes.size()) std::memcpy(&bytes[position], &value, sizeof(T));
}

// Reflection has five calls for each type. `index` is past the end to add an element.
template <typename T, typename Get, typename Set, typename Change>
void Update(Message& message, const FieldDescriptor& field, int index, Get get, Set set,
            Change change) {
  const Reflection& reflection = *message.GetReflection();
  if (!field.is_repeated()) {
    return (reflection.*set)(&message, &field,
                             static_cast<T>(change((reflection.*get)(message, &field))));
  }
  const auto list = reflection.GetMutableRepeatedFieldRef<T>(&message, &field);
  if (index == list.size()) list.Add(index > 0 ? list.Get(index - 1) : T());
  list.Set(index, static_cast<T>(change(list.Get(index))));
}

}  // namespace

std::vector<Message*> MessageMutator::MessagesIn(Message& root) {
  std::vector<Message*> all = {&root};
  for (size_t next = 0; next < all.size(); ++next) {
    Message* message = all[next];
    const Reflection& reflection = *message->GetReflection();
    for (const Field* field : FieldsSetIn(*message)) {
      if (field->cpp_type() != Field::CPPTYPE_MESSAGE) continue;
      if (!field->is_repeated()) all.push_back(reflection.MutableMessage(message, field));
      for (int i = 0; field->is_repeated() && i < reflection.FieldSize(*message, field); ++i) {
        all.push_back(reflection.MutableRepeatedMessage(message, field, i));
      }
    }
  }
  return all;
}

int64_t MessageMutator::Integer(int64_t old) {
  constexpr int kEdgeBits[] = {7,  8,  10, 12, 15, 16, 20, 24, 31,
                               31, 32, 32, 40, 53, 61, 62, 63, 63};
  const uint64_t edge = (uint64_t{1} << AnyOf(kEdgeBits)) + Below(3) - 1;
  const uint64_t choices[] = {Below(6) - uint64_t{2},  Below(6) - uint64_t{2},
                              Below(35) + uint64_t{0}, old + uint64_t{1},
                              old - uint64_t{1},       edge,
                              OneIn(2) ? edge : -edge};
  return static_cast<int64_t>(AnyOf(choices));
}

double MessageMutator::Real() {
  using Limits = std::numeric_limits<float>;
  constexpr double kValues[] = {0,
                                0.3,
                                0.5,
                                1,
                                1.5,
                                2,
                                3,
                                300,
                                1e-5,
                                1e-30,
                                1e-45,
                                3e9,
                                1e19,
                                Limits::max(),
                                Limits::infinity(),
                                Limits::quiet_NaN()};
  return AnyOf(kValues) * (OneIn(4) ? -1 : 1);
}

std::string MessageMutator::Bytes(std::string old) {
  const size_t size = old.size();
  const size_t position = Below(size + 1);
  switch (Below(5)) {
    case 0:
      Overwrite(old, position, Integer(0));
      break;
    case 1:
      Overwrite(old, position, static_cast<int32_t>(Integer(0)));
      break;
    case 2:
      Overwrite(old, position, static_cast<float>(Real()));
      break;
    default:
      old.resize(size + 16);
      old.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(old.data()), size, old.size()));
  }
  return old;
}

std::string MessageMutator::Text(std::string old, Message& root) {
  if (OneIn(10)) return "";
  std::vector<std::string> names;
  for (const Message* message : MessagesIn(root)) {
    const Reflection& reflection = *message->GetReflection();
    for (const Field* field : FieldsSetIn(*message)) {
      if (field->type() != Field::TYPE_STRING) continue;
      names.push_back(field->is_repeated() ? reflection.GetRepeatedString(*message, field, 0)
                                           : reflection.GetString(*message, field));
    }
  }
  return names.empty() || OneIn(3) ? Bytes(std::move(old)) : AnyOf(names);
}

void MessageMutator::ChangeValue(Message& message, const Field& field, int index, Message& root) {
  using R = Reflection;
  const auto integer = [this](auto old) { return Integer(static_cast<int64_t>(old)); };
  const auto real = [this](auto) { return Real(); };
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return Update<int32_t>(message, field, index, &R::GetInt32, &R::SetInt32, integer);
    case Field::CPPTYPE_INT64:
      return Update<int64_t>(message, field, index, &R::GetInt64, &R::SetInt64, integer);
    case Field::CPPTYPE_UINT32:
      return Update<uint32_t>(message, field, index, &R::GetUInt32, &R::SetUInt32, integer);
    case Field::CPPTYPE_UINT64:
      return Update<uint64_t>(message, field, index, &R::GetUInt64, &R::SetUInt64, integer);
    case Field::CPPTYPE_ENUM:
      return Update<int32_t>(message, field, index, &R::GetEnumValue, &R::SetEnumValue, [&](int) {
        return field.enum_type()->value(Below(field.enum_type()->value_count()))->number();
      });
    case Field::CPPTYPE_FLOAT:
      return Update<float>(message, field, index, &R::GetFloat, &R::SetFloat, real);
    case Field::CPPTYPE_DOUBLE:
      return Update<double>(message, field, index, &R::GetDouble, &R::SetDouble, real);
    case Field::CPPTYPE_BOOL:
      return Update<bool>(message, field, index, &R::GetBool, &R::SetBool, std::logical_not());
    case Field::CPPTYPE_STRING: {
      using Setter = void (R::*)(Message*, const Field*, std::string) const;
      return Update<std::string>(
          message, field, index, &R::GetString, Setter{&R::SetString}, [&](std::string old) {
            return field.type() == Field::TYPE_BYTES ? Bytes(std::move(old))
                                                     : Text(std::move(old), root);
          });
    }
    case Field::CPPTYPE_MESSAGE: {
      const R& reflection = *message.GetReflection();
      if (!field.is_repeated()) {
        return MutateField(*reflection.MutableMessage(&message, &field), root);
      }
      const int size = reflection.FieldSize(message, &field);
      if (index == size) {
        Message& added = *reflection.AddMessage(&message, &field);
        if (size > 0) added.CopyFrom(reflection.GetRepeatedMessage(message, &field, Below(size)));
      }
      return MutateField(*reflection.MutableRepeatedMessage(&message, &field, index), root);
    }
  }
}

void MessageMutator::MutateField(Message& message, Message& root) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  if (type.field_count() == 0) return;
  std::vector<const Field*> set = FieldsSetIn(message);
  const Field* field = set.empty() || OneIn(6) ? type.field(Below(type.field_count())) : AnyOf(set);
  const Reflection& reflection = *message.GetReflection();
  const int size = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
  if (OneIn(20)) return reflection.ClearField(&message, field);
  if (size > 0 && OneIn(5)) {
    reflection.SwapElements(&message, field, Below(size), size - 1);
    if (!OneIn(3)) reflection.RemoveLast(&message, field);
    return;
  }
  ChangeValue(message, *field, size == 0 || OneIn(5) ? size : Below(size), root);
}

void MessageMutator::Mutate(Message& root) {
  std::vector<Message*> all = MessagesIn(root);
  MutateField(*AnyOf(all), root);
}

void MessageMutator::Graft(Message& donor, Message& root) {
  std::vector<Message*> gifts = MessagesIn(donor);
  const Message& gift = *AnyOf(gifts);
  std::vector<std::pair<Message*, const Field*>> places;
  for (Message* message : MessagesIn(root)) {
    for (int i = 0; i < message->GetDescriptor()->field_count(); ++i) {
      const Field* field = message->GetDescriptor()->field(i);
      if (field->message_type() == gift.GetDescriptor()) places.emplace_back(message, field);
    }
  }
  if (places.empty()) return;
  const auto [message, field] = AnyOf(places);
  const Reflection& reflection = *message->GetReflection();
  const int size = field->is_repeated() ? reflection.FieldSize(*message, field) : 0;
  Message* target = !field->is_repeated() ? reflection.MutableMessage(message, field)
                    : size == 0 || OneIn(2)
                        ? reflection.AddMessage(message, field)
                        : reflection.MutableRepeatedMessage(message, field, Below(size));
  target->CopyFrom(gift);
}

size_t WriteIfFits(const Message& message, uint8_t* data, size_t old_size, size_t max_size) {
  const std::string bytes = message.SerializePartialAsString();
  if (bytes.size() > max_size) return old_size;
  std::ranges::copy(bytes, data);
  return bytes.size();
}

}  // namespace onnxd::fuzz
