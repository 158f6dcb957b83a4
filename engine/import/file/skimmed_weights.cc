#include "engine/import/file/skimmed_weights.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <onnx/onnx_pb.h>

#include <array>

namespace onnxd {
namespace {

using google::protobuf::io::CodedInputStream;

enum WireType : uint32_t { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

// The field numbers that lead from a model to its graph, to an initializer, to its raw_data.
constexpr std::array<uint32_t, 3> kPath = {onnx::ModelProto::kGraphFieldNumber,
                                           onnx::GraphProto::kInitializerFieldNumber,
                                           onnx::TensorProto::kRawDataFieldNumber};
constexpr uint64_t kWorthSkipping = 4096;

void AppendVarint(uint64_t value, std::string& out) {
  std::array<uint8_t, 10> bytes{};
  out.append(bytes.data(),
             google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, bytes.data()));
}

// A varint may be longer than it needs to be, so its bytes can be reserved before it is known.
constexpr size_t kLengthBytes = 5;

void WritePaddedLength(uint64_t length, char* to) {
  for (size_t i = 0; i < kLengthBytes; ++i, length >>= 7) {
    to[i] = static_cast<char>((length & 0x7f) | (i + 1 < kLengthBytes ? 0x80 : 0));
  }
}

bool CopyBytes(CodedInputStream& in, uint64_t count, std::string& out) {
  out.resize(out.size() + count);
  return in.ReadRaw(out.data() + out.size() - count, static_cast<int>(count));
}

// Copies the fields of one message, up to the position `end`.
bool Skim(CodedInputStream& in, int64_t end, size_t depth, std::string& out,
          std::vector<FileRange>& skipped) {
  while (in.CurrentPosition() < end) {
    const uint32_t tag = in.ReadTag();
    const uint32_t type = tag & 7;
    uint64_t number = type == kFixed64 ? 8 : 4;
    if (tag == 0 || (type != kFixed64 && type != kFixed32 && type != kVarint && type != kSized))
      return false;
    if ((type == kVarint || type == kSized) && !in.ReadVarint64(&number)) return false;
    const int64_t start = in.CurrentPosition();
    if (start > end || (type != kVarint && number > static_cast<uint64_t>(end - start)))
      return false;

    const bool on_path = type == kSized && tag >> 3 == kPath[depth];
    if (on_path && depth + 1 < kPath.size()) {
      if (depth == 1) skipped.emplace_back();
      AppendVarint(tag, out);
      const size_t inner = out.append(kLengthBytes, '\0').size();
      if (!Skim(in, start + static_cast<int64_t>(number), depth + 1, out, skipped)) return false;
      WritePaddedLength(out.size() - inner, &out[inner - kLengthBytes]);
      continue;
    }
    // If raw_data appears twice, the later field wins. Leave that case to the parser.
    if (on_path && skipped.back().bytes > 0) return false;
    if (on_path && number >= kWorthSkipping) {
      skipped.back() = {start, static_cast<int64_t>(number)};
      if (!in.Skip(static_cast<int>(number))) return false;
      continue;
    }
    AppendVarint(tag, out);
    if (type == kVarint || type == kSized) AppendVarint(number, out);
    if (type != kVarint && !CopyBytes(in, number, out)) return false;
  }
  return true;
}

// An InputFile as protobuf reads it.
class FileStream final : public google::protobuf::io::CopyingInputStream {
 public:
  explicit FileStream(const InputFile& file) : file_(file) {}

  int Read(void* buffer, int size) override {
    const int64_t start = position_;
    const int count = Skip(size);
    return file_.Read(start, count, buffer).ok() ? count : -1;
  }
  int Skip(int count) override {
    const auto skipped = static_cast<int>(std::min<int64_t>(count, file_.size() - position_));
    position_ += skipped;
    return skipped;
  }

 private:
  const InputFile& file_;
  int64_t position_ = 0;
};

}  // namespace

std::optional<SkimmedModel> SkimModel(const InputFile& file) {
  FileStream source(file);
  google::protobuf::io::CopyingInputStreamAdaptor stream(&source);
  CodedInputStream in(&stream);
  SkimmedModel model;
  if (!Skim(in, file.size(), 0, model.bytes, model.raw_data)) return std::nullopt;
  return model;
}

}  // namespace onnxd
