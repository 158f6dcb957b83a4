// Prints the demo model's name for a vertical stroke.
#include <iostream>
#include <vector>

#include "engine/model.h"

int main(int argc, char** argv) {
  if (argc != 2 || onnxd::Check(argv[1]).verdict() != onnxd::Verdict::kRuns) return 1;
  const onnxd::LoadResult loaded = onnxd::Load(argv[1]);

  float pixels[8][8] = {};
  for (auto& row : pixels) row[3] = row[4] = 16;
  const std::vector<onnxd::NamedValue> inputs = {
      {"image", onnxd::Tensor::Borrow(onnxd::DType::kFloat32, onnxd::Shape{1, 8, 8}, pixels)}};
  const auto outputs = loaded.model->Run(inputs, {.outputs = {"label"}});
  if (!outputs.ok()) {
    std::cerr << outputs.status() << "\n";
    return 1;
  }
  std::cout << outputs->front().value.tensor().values<std::string>()[0] << "\n";
}
