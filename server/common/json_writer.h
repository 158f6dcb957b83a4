#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxd {

// Builds compact JSON, and puts in the commas:
//   json.BeginObject().Key("ready").Bool(true).EndObject();
class JsonWriter {
 public:
  JsonWriter& BeginObject() { return Raw("{").Opened(); }
  JsonWriter& EndObject() { return Opened().Raw("}"); }
  JsonWriter& BeginArray() { return Raw("[").Opened(); }
  JsonWriter& EndArray() { return Opened().Raw("]"); }
  JsonWriter& Key(std::string_view key) { return String(key).Opened().Raw(":").Opened(); }

  // Control characters are escaped, so the result is safe on a terminal. Text that is not UTF-8 is
  // written as Printable gives it.
  JsonWriter& String(std::string_view text);
  JsonWriter& Bool(bool value) { return Raw(value ? "true" : "false"); }
  JsonWriter& Int(int64_t value);
  JsonWriter& Uint(uint64_t value);
  // The shortest text that reads back the same. As in Triton and Python, non-finite values are
  // written as NaN, Infinity or -Infinity.
  JsonWriter& Float(float value);
  JsonWriter& Double(double value);

  template <typename Range>
  JsonWriter& Ints(const Range& values) {
    BeginArray();
    for (const int64_t value : values) Int(value);
    return EndArray();
  }

  // A value that is JSON already.
  JsonWriter& Raw(std::string_view json) {
    if (after_value_) text_ += ',';
    text_ += json;
    after_value_ = true;
    return *this;
  }

  void Reserve(size_t bytes) { text_.reserve(bytes); }
  const std::string& text() const { return text_; }
  std::string Take() { return std::move(text_); }

 private:
  JsonWriter& Opened() {
    after_value_ = false;
    return *this;
  }

  std::string text_;
  bool after_value_ = false;
};

}  // namespace onnxd
