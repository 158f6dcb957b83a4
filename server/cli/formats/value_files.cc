#include "server/cli/formats/value_files.h"

#include <algorithm>

#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/wire_tensor.h"
#include "server/cli/formats/npy.h"
#include "server/common/json_reader.h"
#include "server/http/routes/json_tensor.h"
#include "server/servables/graph/samples.h"

namespace onnxd {
namespace {

// Fits the shape that a user typed to `spec`: adds missing leading dimensions, or reshapes a flat
// list.
absl::StatusOr<Shape> FittedShape(const Shape& shape, const ValueSpec& spec) {
  if (!spec.has_rank || shape.size() == spec.shape.size()) return shape;
  if (shape.size() > 1) {
    Shape padded = shape;
    while (padded.size() < spec.shape.size()) padded.insert(padded.begin(), 1);
    return padded;
  }
  const int64_t count = ElementCount(shape);
  const std::optional<Shape> fitted = ShapeForCount(spec.shape, count);
  if (!fitted)
    return Invalid("%s has several dynamic dimensions, so nest the values", spec.TypeString());
  if (ElementCount(*fitted) == count) return *fitted;
  return Invalid("expected values that fill %s, but got %d", spec.TypeString(), count);
}

absl::StatusOr<std::string> Serialize(const NamedValue& output, std::span<const ValueSpec> specs,
                                      bool as_npy) {
  if (as_npy) {
    if (output.value.is_tensor()) return SerializeNpy(output.value.tensor());
    return Unsupported("only a tensor can be written as .npy; use the .pb format");
  }
  const auto spec = std::ranges::find(specs, output.name, &ValueSpec::name);
  if (spec != specs.end()) return SerializeValueProto(*spec, output.value);
  return SerializeTensorProto(output.name, output.value.tensor());
}

}  // namespace

absl::StatusOr<Tensor> ParseJsonValues(std::string_view text, const ValueSpec& spec) {
  if (DatatypeName(spec.dtype).empty()) return Unsupported("JSON cannot hold %v", spec.dtype);
  const std::string padded = absl::StrCat(text, std::string(kJsonPadding, ' '));
  ASSIGN_OR_RETURN(const Tensor tensor,
                   TensorFromJson({padded.data(), text.size()}, spec.dtype, std::nullopt));
  ASSIGN_OR_RETURN(const Shape shape, FittedShape(tensor.shape(), spec));
  return tensor.View(shape);
}

absl::StatusOr<NamedValue> ReadValueFile(const Path& file, std::span<const ValueSpec> specs,
                                         int64_t number) {
  if (file.extension() == ".pb") return ReadValueProto(file, specs, number);
  const auto read = [&]() -> absl::StatusOr<NamedValue> {
    ASSIGN_OR_RETURN(const ValueSpec* spec, SpecAt(specs, number));
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, MemoryBudget()));
    if (file.extension() != ".npy" && file.extension() != ".json") {
      return Invalid("expected a .npy, .pb or .json file");
    }
    ASSIGN_OR_RETURN(Tensor tensor,
                     file.extension() == ".npy" ? ParseNpy(bytes) : ParseJsonValues(bytes, *spec));
    return NamedValue{spec->name, std::move(tensor)};
  };
  absl::StatusOr<NamedValue> value = read();
  RETURN_IF_ERROR(At(Printable(file.native()), value.status()));
  return value;
}

absl::StatusOr<InputFolder> ReadInputFolder(const Path& folder, std::span<const ValueSpec> specs) {
  if (!IsFolder(folder)) return Invalid("there is no folder %s", Quoted(folder.native()));
  std::map<int64_t, Path> files = NumberedFiles(folder, "input_", ".npy");
  InputFolder read{.has_npy = !files.empty()};
  for (const auto& [number, file] : NumberedFiles(folder, "input_", ".pb")) {
    if (!files.emplace(number, file).second) {
      return Invalid("%s has both input_%d.pb and input_%d.npy; expected one of them",
                     Quoted(folder.native()), number, number);
    }
  }
  if (files.empty() && !std::ranges::all_of(specs, &ValueSpec::optional)) {
    return Invalid("%s has no input_0.pb or input_0.npy", Quoted(folder.native()));
  }
  for (const auto& [number, file] : files) {
    ASSIGN_OR_RETURN(read.inputs.emplace_back(), ReadValueFile(file, specs, number));
  }
  return read;
}

absl::StatusOr<std::vector<Path>> WriteOutputFolder(const Path& folder,
                                                    std::span<const NamedValue> outputs,
                                                    std::span<const ValueSpec> specs, bool as_npy) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Invalid("cannot create %s: %s", Quoted(folder.native()), error.message());
  std::vector<Path> files;
  for (const NamedValue& output : outputs) {
    const absl::StatusOr<std::string> bytes = Serialize(output, specs, as_npy);
    RETURN_IF_ERROR(At(absl::StrCat("output ", Quoted(output.name)), bytes.status()));
    files.push_back(folder / absl::StrCat("output_", files.size(), as_npy ? ".npy" : ".pb"));
    RETURN_IF_ERROR(WriteFile(files.back(), *bytes));
  }
  return files;
}

}  // namespace onnxd
