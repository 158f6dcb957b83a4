// A model on a Hugging Face hub, as a user names it.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/sources/url.h"

namespace onnxd {

struct HubReference {
  // ORG/REPO.
  std::string repository;
  // Both are empty unless a URL has them. `file` is a graph.
  std::string revision;
  std::string file;

  std::string name() const { return repository.substr(repository.find('/') + 1); }
};

// Takes ORG/REPO, or the URL of a model's page, folder or file on huggingface.co or at `endpoint`.
absl::StatusOr<HubReference> ParseHubReference(std::string_view text, const Url& endpoint);

bool IsRepositoryName(std::string_view text);

}  // namespace onnxd
