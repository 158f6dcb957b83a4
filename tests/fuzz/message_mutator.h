// Changes to a protobuf message that leave it a message. Changing its bytes mostly does not, and a
// fuzzer then spends its time in the parser.
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <random>
#include <string>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace onnxd::fuzz {

class MessageMutator {
 public:
  using Message = google::protobuf::Message;

  explicit MessageMutator(unsigned seed) : random_(seed) {}

  // Sets, adds, repeats or removes one field, anywhere in `root`.
  void Mutate(Message& root);
  // The same, in `message` itself. Names are drawn from all of `root`.
  void MutateField(Message& message, Message& root);
  // Copies a message from somewhere in `donor` over, or beside, one of its type in `root`.
  void Graft(Message& donor, Message& root);

  // In [0, count).
  int Below(size_t count) { return static_cast<int>(random_() % count); }
  bool OneIn(int count) { return Below(count) == 0; }
  template <typename List>
  auto& AnyOf(List& list) {
    return list[Below(std::size(list))];
  }
  // Small, near `old`, or at the edge of some integer type.
  int64_t Integer(int64_t old);
  double Real();
  std::string Bytes(std::string old);

  // `root` and every message in it.
  static std::vector<Message*> MessagesIn(Message& root);

 private:
  using Field = google::protobuf::FieldDescriptor;

  void ChangeValue(Message& message, const Field& field, int index, Message& root);
  std::string Text(std::string old, Message& root);

  std::minstd_rand random_;
};

// For a mutator's result. Gives the size, or `old_size` with nothing changed if it does not fit.
size_t WriteIfFits(const google::protobuf::Message& message, uint8_t* data, size_t old_size,
                   size_t max_size);

}  // namespace onnxd::fuzz
