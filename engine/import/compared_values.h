// The constants that a graph compares its inputs with, for whoever has to make inputs up.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace onnxd {

// Strings, or integers in decimal, in the order of the nodes. Each list has at most 64.
struct ComparedValues {
  // What Equal nodes test the input for, such as a sample rate.
  std::vector<std::string> tested;
  // The first category of each encoder that reads the input.
  std::vector<std::string> categories;
};

// By input name. An input is followed through the nodes that only move or convert its elements.
// Reads no weights. The result is empty if the file is not a model.
std::map<std::string, ComparedValues> ListComparedValues(const std::string& path);

}  // namespace onnxd
