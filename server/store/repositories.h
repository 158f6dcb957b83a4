// The stores of all the --model-repository flags, seen as one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/store.h"

namespace onnxd {

// Thread-safe.
class Repositories {
 public:
  // A root is made if it is missing, and `model_name` names one that is a single model. Fails
  // for a URL, a root that cannot be read, or a store of a newer format.
  static absl::StatusOr<Repositories> Open(const std::vector<std::string>& roots,
                                           const std::string& model_name);

  const std::vector<Store>& stores() const { return stores_; }

  // The names that may be models, in the roots that can be listed. The list may contain duplicates.
  std::vector<std::string> Names() const;

  // NOT_FOUND if no repository has the model, and ALREADY_EXISTS if two do.
  absl::StatusOr<StoredModel> Read(std::string_view name) const;

  // Where changes to the model go: the store that has it, or else the first.
  absl::StatusOr<const Store*> StoreFor(std::string_view name) const;

 private:
  std::vector<Store> stores_;
};

}  // namespace onnxd
