#include "server/cli/made_up_inputs.h"

#include <algorithm>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/snippets.h"

namespace onnxd {
namespace {

struct ExampleInput {
  const ValueSpec* spec;
  Shape shape;
};

absl::Status ApplyShape(std::string_view flag, std::vector<ExampleInput>& examples) {
  const size_t equals = flag.rfind('=');
  const bool named = equals != std::string_view::npos;
  Shape shape;
  for (const std::string_view size : absl::StrSplit(flag.substr(named ? equals + 1 : 0),
                                                    absl::ByAnyChar(",x"), absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back()) || shape.back() < 0) {
      return Invalid("--shape is %s; expected sizes, as in image=8,3,224,224", Quoted(flag));
    }
  }
  bool found = false;
  for (ExampleInput& example : examples) {
    if (named && example.spec->name != flag.substr(0, equals)) continue;
    example.shape = shape;
    found = true;
  }
  return found ? absl::OkStatus() : Invalid("--shape %s names no input of the model", Quoted(flag));
}

// Floats are random, since kernels may skip zeros. Integers are 1: a valid token, index or mask.
absl::StatusOr<Tensor> MadeUpTensor(DType dtype, Dims shape) {
  using Integers = TypeList<int64_t, int32_t, int8_t, uint8_t, bool>;
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, shape));
  if (dtype == DType::kFloat32) {
    std::mt19937 random(1);
    std::uniform_real_distribution<float> uniform;
    std::ranges::generate(tensor.mutable_values<float>(), [&] { return uniform(random); });
  } else if (Integers::kSet.contains(dtype)) {
    Integers::Visit(dtype, [&]<typename T>() { std::ranges::fill(tensor.mutable_values<T>(), 1); });
  }
  return tensor;
}

}  // namespace

absl::StatusOr<std::vector<NamedValue>> MakeUpInputs(const Model& model,
                                                     std::span<const std::string> shape_flags) {
  std::vector<ExampleInput> examples;
  ExampleShapes shapes;
  for (const ValueSpec& spec : model.inputs()) {
    if (spec.optional) continue;
    examples.push_back({&spec, shapes.For(spec.has_rank, spec.shape, spec.dim_names)});
  }
  for (const std::string& flag : shape_flags) RETURN_IF_ERROR(ApplyShape(flag, examples));
  std::vector<NamedValue> inputs;
  for (const auto& [spec, shape] : examples) {
    ASSIGN_OR_RETURN(Tensor tensor, MadeUpTensor(spec->dtype, shape));
    inputs.push_back({spec->name, std::move(tensor)});
  }
  return inputs;
}

}  // namespace onnxd
