#include "server/http/routes/json_reader.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "engine/tensor/half.h"
#include "server/api/wire_tensor.h"

namespace onnxd {
namespace {

namespace ondemand = simdjson::ondemand;

static_assert(kJsonPadding >= simdjson::SIMDJSON_PADDING);

// The most JSON values outside tensor data, since each takes far more memory than its text.
constexpr int64_t kMaxValues = 200'000;
constexpr size_t kReusedParserText = 256 << 10;

using Scalar = std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string_view>;

// One text, and the parser that walks it.
class Document {
 public:
  absl::Status Open(std::string_view text) {
    text_ = text;
    thread_local ondemand::parser reused;
    ondemand::parser* parser = &reused;
    if (text.size() > kReusedParserText) {
      ASSIGN_OR_RETURN(memory_, Reservation::Make(kJsonParserBytes * std::ssize(text)));
      parser = &own_parser_.emplace();
    }
    const auto error =
        parser->iterate(text.data(), text.size(), text.size() + kJsonPadding).get(document_);
    return error ? Invalid("malformed JSON: %s", Reason(error)) : absl::OkStatus();
  }

  ondemand::document& root() { return document_; }

  absl::Status Check(simdjson::error_code error) {
    if (!error) [[likely]] {
      return absl::OkStatus();
    }
    const char* at = nullptr;
    const bool located = !document_.current_location().get(at) && at >= text_.data() &&
                         error != simdjson::INCOMPLETE_ARRAY_OR_OBJECT;
    return Malformed(located ? at : text_.data() + text_.size(), Reason(error));
  }

  absl::Status CheckEnd() {
    return Check(document_.at_end() ? simdjson::SUCCESS : simdjson::TRAILING_CONTENT);
  }

  // For a value, or for a document that is one scalar.
  template <typename Value>
  absl::Status ReadScalar(Value& value, std::string_view token, Scalar& out) {
    const char first = token.empty() ? ' ' : token.front();
    if (first == '"') return Check(value.get_string().get(out.emplace<std::string_view>()));
    if (first == '-' || absl::ascii_isdigit(first)) {
      ondemand::number number;
      if (!value.get_number().get(number)) {
        if (number.is_int64()) {
          out = number.get_int64();
        } else if (number.is_uint64()) {
          out = number.get_uint64();
        } else {
          out = number.get_double();
        }
        return absl::OkStatus();
      }
      // An integer of more than 64 bits is still a fine float.
      if (!value.get_double().get(out.emplace<double>())) return absl::OkStatus();
    }
    return ReadWord(absl::StripTrailingAsciiWhitespace(token), out);
  }

 private:
  static std::string_view Reason(simdjson::error_code error) {
    switch (error) {
      case simdjson::EMPTY:
        return "it is empty";
      case simdjson::UTF8_ERROR:
        return "it is not UTF-8";
      case simdjson::UNCLOSED_STRING:
        return "a string has no closing quote";
      case simdjson::UNESCAPED_CHARS:
        return "a string holds a control character, or the text is UTF-16 or binary";
      case simdjson::STRING_ERROR:
        return "a string holds a wrong escape";
      case simdjson::INCOMPLETE_ARRAY_OR_OBJECT:
        return "it does not end with the bracket that it starts with";
      case simdjson::TRAILING_CONTENT:
        return "more follows after its end";
      default:
        return "a comma, colon, quote or bracket is missing or misplaced";
    }
  }

  absl::Status Malformed(const char* at, std::string_view reason) const {
    constexpr size_t kContext = 16;
    const size_t offset = std::min<size_t>(at - text_.data(), text_.size());
    return Invalid("malformed JSON near %s: %s",
                   Quoted(text_.substr(offset - std::min(offset, kContext), 2 * kContext)), reason);
  }

  absl::Status ReadWord(std::string_view word, Scalar& out) const {
    if (word == "true" || word == "false") {
      out = word == "true";
    } else if (word == "null") {
      out = nullptr;
    } else if (word == "NaN") {
      out = std::numeric_limits<double>::quiet_NaN();
    } else if (word == "Infinity" || word == "-Infinity") {
      out = (word.front() == '-' ? -1 : 1) * std::numeric_limits<double>::infinity();
    } else {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a position, not a string.
      return Malformed(word.data(),
                       absl::StrCat("expected a value, but got ", Quoted(word.substr(0, 40))));
    }
    return absl::OkStatus();
  }

  std::string_view text_;
  Reservation memory_;
  std::optional<ondemand::parser> own_parser_;
  ondemand::document document_;
};

absl::Status TooDeep() { return Invalid("the JSON is nested more than %d deep", kMaxJsonDepth); }

// This and the other Store functions return false for a value that the type cannot hold.
template <typename T>
bool StoreInteger(const Scalar& scalar, T& out) {
  const auto store = [&](auto value) {
    out = static_cast<T>(value);
    return std::in_range<T>(value);
  };
  if (const auto* value = std::get_if<int64_t>(&scalar)) return store(*value);
  if (const auto* value = std::get_if<uint64_t>(&scalar)) return store(*value);
  const auto* value = std::get_if<double>(&scalar);
  return value != nullptr && std::abs(*value) <= 0x1p53 && std::trunc(*value) == *value &&
         store(static_cast<int64_t>(*value));
}

class TreeReader {
 public:
  explicit TreeReader(Document& document) : document_(document) {}

  absl::Status Read(ondemand::value value, int depth, JsonValue& out) {
    if (depth > kMaxJsonDepth) return TooDeep();
    if (++values_ > kMaxValues) {
      return Invalid("the JSON has more than %d values outside \"data\"", kMaxValues);
    }
    const std::string_view token = value.raw_json_token();
    if (token.starts_with('{')) return ReadObject(value, depth, out);
    if (token.starts_with('[')) {
      auto& items = out.content.emplace<JsonValue::Array>();
      for (auto item : value.get_array()) {
        RETURN_IF_ERROR(document_.Check(item.error()));
        RETURN_IF_ERROR(Read(item.value_unsafe(), depth + 1, items.emplace_back()));
      }
      return absl::OkStatus();
    }
    Scalar scalar;
    RETURN_IF_ERROR(document_.ReadScalar(value, token, scalar));
    // JSON has one kind of number, and some writers give every one a decimal point.
    if (int64_t whole = 0; StoreInteger(scalar, whole)) scalar = whole;
    std::visit(
        [&]<typename T>(T content) {
          out.content.emplace<std::conditional_t<std::is_class_v<T>, std::string, T>>(content);
        },
        scalar);
    return absl::OkStatus();
  }

 private:
  absl::Status ReadObject(ondemand::value value, int depth, JsonValue& out) {
    // Three levels of nesting: the request, its list of inputs, and one input.
    constexpr int kDepthOfInput = 3;
    auto& members = out.content.emplace<JsonValue::Object>();
    absl::flat_hash_set<std::string_view> keys;
    for (auto field : value.get_object()) {
      std::string_view key;
      ondemand::value content;
      RETURN_IF_ERROR(document_.Check(field.unescaped_key().get(key)));
      RETURN_IF_ERROR(document_.Check(field.value().get(content)));
      if (!keys.insert(key).second) return Invalid("the JSON has the key %s twice", Quoted(key));
      JsonValue& member = members.emplace_back(std::string(key)).value;
      const std::string_view token = content.raw_json_token();
      if (key != "data" || depth != kDepthOfInput || token.starts_with("null")) {
        RETURN_IF_ERROR(Read(content, depth + 1, member));
        continue;
      }
      auto& data = member.content.emplace<JsonValue::Data>();
      RETURN_IF_ERROR(document_.Check(content.raw_json().get(data.text)));
    }
    return absl::OkStatus();
  }

  Document& document_;
  int64_t values_ = 0;
};

std::string ScalarText(const Scalar& scalar) {
  return std::visit(
      []<typename T>(T value) -> std::string {
        if constexpr (std::is_null_pointer_v<T>) {
          return "null";
        } else if constexpr (std::is_class_v<T>) {
          return absl::StrCat("the string ", Quoted(value));
        } else {
          return absl::StrFormat("%v", value);
        }
      },
      scalar);
}

std::optional<double> AsDouble(const Scalar& scalar) {
  if (const auto* value = std::get_if<double>(&scalar)) return *value;
  if (const auto* value = std::get_if<int64_t>(&scalar)) return static_cast<double>(*value);
  if (const auto* value = std::get_if<uint64_t>(&scalar)) return static_cast<double>(*value);
  return std::nullopt;
}

bool StoreFloat(const Scalar& scalar, Tensor& tensor, int64_t index) {
  const std::optional<double> value = AsDouble(scalar);
  if (!value) return false;
  if (tensor.dtype() == DType::kFloat32) {
    const float narrow = tensor.mutable_data<float>()[index] = static_cast<float>(*value);
    return std::isinf(narrow) == std::isinf(*value);
  }
  if (tensor.dtype() == DType::kFloat64) {
    tensor.mutable_data<double>()[index] = *value;
  } else {
    tensor.mutable_data<uint16_t>()[index] = tensor.dtype() == DType::kFloat16
                                                 ? ToFloat16(*value)
                                                 : ToBFloat16(static_cast<float>(*value));
  }
  return std::isinf(tensor.DoubleAt(index)) == std::isinf(*value);
}

bool Store(const Scalar& scalar, Tensor& tensor, int64_t index) {
  using Integers =
      TypeList<int64_t, int32_t, int16_t, int8_t, uint64_t, uint32_t, uint16_t, uint8_t>;
  const DType dtype = tensor.dtype();
  if (dtype == DType::kString) {
    const auto* text = std::get_if<std::string_view>(&scalar);
    if (text != nullptr) tensor.mutable_data<std::string>()[index] = *text;
    return text != nullptr;
  }
  if (dtype == DType::kBool) {
    uint8_t& out = tensor.mutable_data<uint8_t>()[index];
    const auto* value = std::get_if<bool>(&scalar);
    if (value != nullptr) out = *value ? 1 : 0;
    return value != nullptr || (StoreInteger(scalar, out) && out <= 1);
  }
  if (!Integers::kSet.contains(dtype)) return StoreFloat(scalar, tensor, index);
  return Integers::Visit(
      dtype, [&]<typename T>() { return StoreInteger(scalar, tensor.mutable_data<T>()[index]); });
}

// Walks the data twice: first to count it, so that a false shape allocates nothing, and then to
// fill.
class DataReader {
 public:
  DataReader(std::string_view text, DType dtype) : text_(text), dtype_(dtype) {}

  absl::StatusOr<Tensor> Read(std::optional<Dims> wanted) {
    RETURN_IF_ERROR(document_.Open(text_));
    const bool is_array = text_.starts_with('[');
    if (is_array) RETURN_IF_ERROR(WalkRoot());
    const int64_t count = is_array ? count_ : 1;
    ASSIGN_OR_RETURN(tensor_, AllocateWireTensor(dtype_, wanted.value_or(nesting_), count));
    if (wanted && !NestingFits(*wanted)) {
      return Invalid("the data is nested as %s, but the shape is %s", ShapeString(nesting_),
                     ShapeString(*wanted));
    }
    count_ = 0;
    if (is_array) {
      document_.root().rewind();
      RETURN_IF_ERROR(WalkRoot());
    } else {
      RETURN_IF_ERROR(Fill(document_.root(), text_));
    }
    return std::move(tensor_);
  }

 private:
  // Nesting may merge neighbouring axes, as flat data merges all, but not cut across them.
  bool NestingFits(Dims shape) const {
    int64_t outer = 1;
    int64_t wanted = 1;
    size_t axis = 0;
    if (count_ == 0) return true;
    for (const int64_t size : nesting_) {
      outer *= size;
      for (; wanted < outer && axis < shape.size(); ++axis) wanted *= shape[axis];
      if (wanted != outer) return false;
    }
    return true;
  }

  absl::Status WalkRoot() {
    ondemand::array array;
    RETURN_IF_ERROR(document_.Check(document_.root().get_array().get(array)));
    RETURN_IF_ERROR(Walk(array, 0));
    return document_.CheckEnd();
  }

  absl::Status Walk(ondemand::array array, size_t depth) {
    if (depth >= kMaxJsonDepth) return TooDeep();
    if (depth == nesting_.size()) {
      if (count_ > 0) return MixedDepths();
      nesting_.push_back(kUnknown);
    }
    int64_t size = 0;
    for (auto result : array) {
      ondemand::value item;
      RETURN_IF_ERROR(document_.Check(result.get(item)));
      const std::string_view token = item.raw_json_token();
      ++size;
      if (token.starts_with('[')) {
        ondemand::array inner;
        RETURN_IF_ERROR(document_.Check(item.get_array().get(inner)));
        RETURN_IF_ERROR(Walk(inner, depth + 1));
        continue;
      }
      if (depth + 1 != nesting_.size()) return MixedDepths();
      // The counting pass would skip these tokens without noticing the error.
      if (token.empty() || std::string_view("{]},:").find(token[0]) != std::string_view::npos) {
        return token.starts_with('{') ? Invalid("element %d of the data is an object", count_)
                                      : document_.Check(simdjson::TAPE_ERROR);
      }
      if (tensor_) RETURN_IF_ERROR(Fill(item, token));
      ++count_;
    }
    if (nesting_[depth] == kUnknown) nesting_[depth] = size;
    if (nesting_[depth] == size) return absl::OkStatus();
    return Invalid("the data is ragged: at depth %d, one list has %s and another has %d", depth + 1,
                   Counted(nesting_[depth], "item"), size);
  }

  static absl::Status MixedDepths() {
    return Invalid("the data is ragged: it has both values and lists at one depth");
  }

  template <typename Value>
  absl::Status Fill(Value& value, std::string_view token) {
    if (token.starts_with('{')) return Invalid("the data is an object; expected an array");
    if (count_ >= tensor_.size()) return document_.Check(simdjson::TAPE_ERROR);
    Scalar scalar;
    RETURN_IF_ERROR(document_.ReadScalar(value, token, scalar));
    if (Store(scalar, tensor_, count_)) return absl::OkStatus();
    return Invalid("element %d of the data is %s, which %s cannot hold", count_, ScalarText(scalar),
                   DatatypeName(dtype_));
  }

  std::string_view text_;
  DType dtype_;
  Document document_;
  Shape nesting_;
  int64_t count_ = 0;
  Tensor tensor_;
};

std::string_view Trimmed(std::string_view text) {
  return absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

}  // namespace

const JsonValue* JsonValue::Find(std::string_view key) const {
  const auto* members = As<Object>();
  if (members == nullptr) return nullptr;
  const auto member = std::ranges::find(*members, key, &Member::key);
  return member == members->end() || member->value.As<std::nullptr_t>() ? nullptr : &member->value;
}

std::string_view JsonValue::KindName() const {
  constexpr std::array kNames = {"null",           "a boolean",  "an integer",
                                 "a huge integer", "a fraction", "a string",
                                 "an array",       "an object",  "data"};
  return kNames[content.index()];
}

absl::Status JsonValue::Unexpected(std::string_view key, const JsonValue& like) const {
  if (As<Object>() == nullptr) return Invalid("expected an object, but got %s", KindName());
  const JsonValue* member = Find(key);
  return Invalid("%s is %s; expected %s", Quoted(key),
                 member == nullptr ? "missing" : member->KindName(), like.KindName());
}

absl::StatusOr<JsonValue> ParseJsonObject(std::string_view text) {
  text = Trimmed(text);
  if (!text.starts_with('{')) {
    const bool wide = text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
    return Invalid("malformed JSON: expected an object, but %s",
                   text.empty() ? "the body is empty"
                   : wide       ? "the body is UTF-16; send UTF-8"
                                : absl::StrCat("it starts with ", Quoted(text.substr(0, 16))));
  }
  Document document;
  RETURN_IF_ERROR(document.Open(text));
  ondemand::value root;
  RETURN_IF_ERROR(document.Check(document.root().get_value().get(root)));
  JsonValue tree;
  RETURN_IF_ERROR(TreeReader(document).Read(root, 1, tree));
  RETURN_IF_ERROR(document.CheckEnd());
  return tree;
}

absl::StatusOr<JsonValue> ParseOptionalJsonObject(std::string_view text) {
  return Trimmed(text).empty() ? JsonValue{JsonValue::Object()} : ParseJsonObject(text);
}

absl::StatusOr<Tensor> TensorFromJson(std::string_view text, DType dtype,
                                      std::optional<Dims> shape) {
  return DataReader(Trimmed(text), dtype).Read(shape);
}

}  // namespace onnxd
