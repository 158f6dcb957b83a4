// The table of onnxd's own admin calls. gRPC registers its RPCs from it, and REST its routes. To
// add a verb, declare its RPC in admin.proto, and give it a handler and a row in admin_verbs.cc.
#pragma once

#include <google/protobuf/message.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/api/access.h"
#include "server/api/audit.h"
#include "server/lifecycle/registry.h"

namespace onnxd {

struct AdminVerb {
  struct Route {
    std::string_view method;
    // {name} and {version} in the path fill the request's fields of those names. The JSON body of a
    // POST fills its other fields.
    std::string_view path;
  };
  // Uploads and checks stream files, so each transport has code of its own for them.
  enum class Kind : uint8_t { kUnary, kUpload, kCheck };
  // A handler may block. `audit` already has the action and the model's name.
  using Handler =
      std::function<absl::Status(Registry& registry, const google::protobuf::Message& request,
                                 google::protobuf::Message& response, AuditRecord& audit)>;

  // A method of the service onnxd.v1.Admin.
  std::string_view rpc;
  std::vector<Route> routes;
  Privilege privilege = Privilege::kAdmin;
  // The action in the audit log. Empty for a call that is not logged.
  std::string_view audit_name;
  Kind kind = Kind::kUnary;
  // Set only for kUnary verbs.
  Handler handler;
  // The names of two request fields that a REST body may not both set. Empty if there is no such
  // pair.
  std::array<std::string_view, 2> exclusive_fields;

  std::unique_ptr<google::protobuf::Message> NewRequest() const;
  std::unique_ptr<google::protobuf::Message> NewResponse() const;
};

std::span<const AdminVerb> AdminVerbs();

// For AuditRecord::details: the number and hash of the model's active version.
std::string ActiveVersionDetails(const Registry& registry, std::string_view name);

}  // namespace onnxd
