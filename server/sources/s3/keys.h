// Turns a bucket's keys into the paths of a repository, and says which of them change together.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "server/sources/s3/replies.h"

namespace onnxd::s3 {

// The objects of each group. A path that ends with a slash is a folder.
using Groups = std::map<std::string, Listing>;

// Leaves out the keys that are not safe as paths, and adds the reason for each to `ignored`.
Groups GroupKeys(const Listing& listing, std::vector<std::string>& ignored);

// A group is a model's folder and its record, by the model's name. The group "" has what may belong
// to a repository that is itself one model: the files at the top, version folders and onnx/.
std::string GroupOf(std::string_view path);

// Whether the path is in .onnxd/.
bool IsRecord(std::string_view path);

// Whether the path is in MODEL/VERSION/.
bool IsInVersionOfModel(std::string_view path);

// The first `count` components of a path, with no slash at the end.
std::string_view Leading(std::string_view path, int count);

}  // namespace onnxd::s3
