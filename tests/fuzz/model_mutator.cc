// libFuzzer's hooks for changing models. Most changes aim to leave a model that is still accepted,
// since those reach the rewrites and the kernels.
#include <onnx/defs/schema.h>
#include <onnx/onnx_pb.h>

#include <algorithm>

#include "tests/fuzz/fed_inputs.h"
#include "tests/fuzz/message_mutator.h"

namespace onnxd::fuzz {
namespace {

constexpr int64_t kMostElements = 4096;

// -1 past kMostElements.
int64_t ElementCount(const onnx::TensorProto& tensor) {
  int64_t count = 1;
  for (const int64_t size : tensor.dims()) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) return -1;
  }
  return count > kMostElements ? -1 : count;
}

class ModelMutator {
 public:
  ModelMutator(onnx::ModelProto& model, unsigned seed) : model_(model), random_(seed) {}

  void Mutate() {
    constexpr void (ModelMutator::* kChanges[])() = {
        &ModelMutator::ChangeAnything,  &ModelMutator::ChangeAnything,
        &ModelMutator::ChangeAttribute, &ModelMutator::ChangeAttribute,
        &ModelMutator::AddAttribute,    &ModelMutator::ChangeSize,
        &ModelMutator::ChangeSize,      &ModelMutator::ChangeOneShape,
        &ModelMutator::ChangeValue,     &ModelMutator::ChangeValue,
        &ModelMutator::ChangeType,      &ModelMutator::ToggleFed};
    for (int i = random_.Below(3); i >= 0; --i) (this->*random_.AnyOf(kChanges))();
  }

  // Puts the donor's graph behind this one.
  void Append(onnx::ModelProto& donor) {
    onnx::GraphProto& tail = *donor.mutable_graph();
    if (random_.OneIn(3) || graph().output().empty() || tail.input().empty()) {
      return random_.Graft(donor, model_);
    }
    const std::string joint = tail.input(0).name();
    const std::string prefix(1, static_cast<char>('a' + random_.Below(26)));
    const auto rename = [&](std::string& name) {
      if (!name.empty()) name = name == joint ? graph().output(0).name() : prefix + name;
    };
    const auto is_joint = [&](const auto& value) { return value.name() == joint; };
    google::protobuf::erase_if(*tail.mutable_input(), is_joint);
    google::protobuf::erase_if(*tail.mutable_initializer(), is_joint);
    for (auto* node : All<onnx::NodeProto>(tail)) {
      std::ranges::for_each(*node->mutable_input(), rename);
      std::ranges::for_each(*node->mutable_output(), rename);
    }
    for (auto* value : All<onnx::ValueInfoProto>(tail)) rename(*value->mutable_name());
    for (auto* tensor : All<onnx::TensorProto>(tail)) rename(*tensor->mutable_name());
    if (!random_.OneIn(4)) graph().clear_output();
    graph().MergeFrom(tail);
    if (random_.OneIn(2)) *model_.mutable_opset_import() = donor.opset_import();
    Redeclare();
  }

 private:
  template <typename T>
  static std::vector<T*> All(google::protobuf::Message& root) {
    std::vector<T*> found;
    for (google::protobuf::Message* message : MessageMutator::MessagesIn(root)) {
      if (T* match = google::protobuf::DynamicCastMessage<T>(message)) found.push_back(match);
    }
    return found;
  }

  template <typename T>
  T* Any() {
    std::vector<T*> all = All<T>(model_);
    return all.empty() ? nullptr : random_.AnyOf(all);
  }

  onnx::GraphProto& graph() { return *model_.mutable_graph(); }

  void ChangeAnything() { random_.Mutate(model_); }

  void ChangeAttribute() {
    if (auto* attribute = Any<onnx::AttributeProto>()) Disturb(*attribute);
  }

  void AddAttribute() {
    auto* node = Any<onnx::NodeProto>();
    const onnx::OpSchema* schema =
        node == nullptr ? nullptr : onnx::OpSchemaRegistry::Schema(node->op_type(), node->domain());
    if (schema == nullptr || schema->attributes().empty()) return;
    const onnx::OpSchema::Attribute& formal =
        std::next(schema->attributes().begin(), random_.Below(schema->attributes().size()))->second;
    google::protobuf::erase_if(*node->mutable_attribute(),
                               [&](const auto& old) { return old.name() == formal.name; });
    onnx::AttributeProto& attribute = *node->add_attribute() = formal.default_value;
    attribute.set_name(formal.name);
    attribute.set_type(formal.type);
    for (int i = random_.Below(4); formal.type == onnx::AttributeProto::INTS && i >= 0; --i) {
      attribute.add_ints(1);
    }
    Disturb(attribute);
  }

  void Disturb(onnx::AttributeProto& attribute) {
    if (attribute.type() == onnx::AttributeProto::INT) {
      attribute.set_i(random_.Integer(attribute.i()));
    } else if (attribute.type() == onnx::AttributeProto::FLOAT) {
      attribute.set_f(static_cast<float>(random_.Real()));
    } else if (!attribute.ints().empty() && !random_.OneIn(5)) {
      int64_t& value = random_.AnyOf(*attribute.mutable_ints());
      value = random_.Integer(value);
    } else {
      random_.MutateField(attribute, model_);
    }
    Redeclare();
  }

  // Everywhere at once, so that shapes which fitted still do.
  void ChangeSize() {
    const auto* example = Any<onnx::TensorProto>();
    if (example == nullptr || example->dims().empty()) return;
    const int64_t old = random_.AnyOf(example->dims());
    const int64_t size = random_.Integer(old);
    for (onnx::TensorProto* tensor : All<onnx::TensorProto>(model_)) {
      const bool lists_axes =
          tensor->data_type() == onnx::TensorProto::INT64 && tensor->dims_size() == 1;
      if (lists_axes && !random_.OneIn(4)) continue;
      Reshape(*tensor, [&](auto& dims) { std::ranges::replace(dims, old, size); });
    }
    Redeclare();
  }

  void ChangeOneShape() {
    auto* tensor = Any<onnx::TensorProto>();
    if (tensor == nullptr) return;
    Reshape(*tensor, [&](auto& dims) {
      if (dims.empty() || random_.OneIn(5)) return dims.Add(random_.Below(3));
      if (random_.OneIn(5)) return dims.RemoveLast();
      random_.AnyOf(dims) = random_.Integer(1);
      // An empty tensor can have any other size.
      if (random_.OneIn(4)) random_.AnyOf(dims) = 0;
    });
    Redeclare();
  }

  // Repeats or cuts the raw data to fit. A shape that is too large for that is not taken.
  template <typename Change>
  static void Reshape(onnx::TensorProto& tensor, Change change) {
    const onnx::TensorProto old = tensor;
    change(*tensor.mutable_dims());
    const int64_t before = ElementCount(old);
    const int64_t after = ElementCount(tensor);
    if (before <= 0 || after < 0 || (old.raw_data().empty() && after > 0)) {
      tensor = old;
      return;
    }
    Refill(tensor, old.raw_data().size() * after / before);
  }

  static void Refill(onnx::TensorProto& tensor, size_t bytes) {
    std::string& data = *tensor.mutable_raw_data();
    while (!data.empty() && data.size() < bytes) data += data;
    data.resize(bytes);
  }

  void ChangeValue() {
    auto* tensor = Any<onnx::TensorProto>();
    if (tensor == nullptr) return;
    switch (tensor->data_type()) {
      case onnx::TensorProto::INT64:
        return SetElement(*tensor, random_.Integer(0));
      case onnx::TensorProto::INT32:
        return SetElement(*tensor, static_cast<int32_t>(random_.Integer(0)));
      case onnx::TensorProto::FLOAT:
        return SetElement(*tensor, static_cast<float>(random_.Real()));
      case onnx::TensorProto::DOUBLE:
        return SetElement(*tensor, random_.Real());
      default:
        return random_.MutateField(*tensor, model_);
    }
  }

  template <typename T>
  void SetElement(onnx::TensorProto& tensor, T value) {
    const size_t count = tensor.raw_data().size() / sizeof(T);
    if (count == 0) return random_.MutateField(tensor, model_);
    std::memcpy(tensor.mutable_raw_data()->data() + random_.Below(count) * sizeof(T), &value,
                sizeof(T));
    Redeclare();
  }

  void ChangeType() {
    // By TensorProto's numbers; 0 where there is no raw form.
    constexpr int kBits[] = {0, 32, 8,  8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64,
                             0, 0,  16, 8, 8,  8,  8,  4,  4, 4, 8,  2,  2};
    const auto* example = Any<onnx::TensorProto>();
    const int type = random_.Below(std::size(kBits));
    if (example == nullptr || kBits[type] == 0) return;
    const int old = example->data_type();
    for (onnx::TensorProto* tensor : All<onnx::TensorProto>(model_)) {
      const int64_t count = ElementCount(*tensor);
      if (tensor->data_type() != old || count < 0 || !tensor->has_raw_data()) continue;
      tensor->set_data_type(type);
      Refill(*tensor, (count * kBits[type] + 7) / 8);
    }
    Redeclare();
  }

  // Makes a constant of an input, or an input of a constant.
  void ToggleFed() {
    if (graph().initializer().empty()) return;
    onnx::TensorProto& tensor = random_.AnyOf(*graph().mutable_initializer());
    google::protobuf::erase_if(*graph().mutable_input(),
                               [&](const auto& input) { return input.name() == tensor.name(); });
    if (tensor.doc_string() == kFed) return tensor.clear_doc_string();
    tensor.set_doc_string(kFed);
    graph().add_input()->set_name(tensor.name());
    Redeclare();
  }

  // Declares the inputs as they are fed, with sizes fixed or free, and the outputs not at all.
  void Redeclare() {
    graph().clear_value_info();
    for (onnx::ValueInfoProto& output : *graph().mutable_output()) output.clear_type();
    for (onnx::ValueInfoProto& input : *graph().mutable_input()) {
      const auto fed = std::ranges::find(graph().initializer(), input.name(),
                                         [](const auto& tensor) { return tensor.name(); });
      if (fed == graph().initializer().end()) continue;
      onnx::TypeProto::Tensor& type = *input.mutable_type()->mutable_tensor_type();
      type.set_elem_type(fed->data_type());
      type.clear_shape();
      if (random_.OneIn(8)) continue;
      const bool fixed = random_.OneIn(2);
      onnx::TensorShapeProto& shape = *type.mutable_shape();
      for (const int64_t size : fed->dims()) {
        onnx::TensorShapeProto::Dimension& dimension = *shape.add_dim();
        if (fixed || random_.OneIn(2)) dimension.set_dim_value(size);
      }
    }
  }

  onnx::ModelProto& model_;

  MessageMutator random_;
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  constexpr unsigned kOneInForBytes = 16;
  onnx::ModelProto model;
  if (seed % kOneInForBytes == 0 || !model.ParseFromArray(data, static_cast<int>(size))) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  ModelMutator(model, seed).Mutate();
  return WriteIfFits(model, data, size, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size, uint8_t* out,
                                            size_t max_size, unsigned seed) {
  onnx::ModelProto model;
  onnx::ModelProto donor;
  // Unchecked, joined models fill the corpus, and each takes as long as ten small ones.
  constexpr size_t kMostJoinedBytes = 4 << 10;
  if (first_size + second_size > kMostJoinedBytes || seed % 2 == 0 ||
      !model.ParseFromArray(first, static_cast<int>(first_size)) ||
      !donor.ParseFromArray(second, static_cast<int>(second_size))) {
    return 0;
  }
  ModelMutator(model, seed).Append(donor);
  return WriteIfFits(model, out, 0, max_size);
}

}  // namespace onnxd::fuzz
