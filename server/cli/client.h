// The gRPC client that the subcommands use.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/api/access.h"
#include "server/api/inference.h"
#include "server/api/report_proto.h"
#include "server/api/snippets.h"
#include "server/cli/command.h"
#include "server/cli/model_files.h"
#include "server/cli/trial_flags.h"

namespace onnxd {

struct ClientOptions {
  bool UsesTls() const { return tls || !ca_file.empty() || !certificate_file.empty(); }

  std::string server = "127.0.0.1:8001";
  std::string token_file;
  // Setting any of the TLS files also turns TLS on.
  bool tls = false;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  // For each call; zero is no limit.
  double timeout_seconds = 0;
  // Off only for calls that send no secret.
  bool verify_server = true;
};

// Returns `flags`, followed by the flags that fill `options`.
std::vector<Flag> WithClientFlags(std::vector<Flag> flags, ClientOptions& options);

// A failed call has the server's status, or UNAVAILABLE if there is no server.
class Client {
 public:
  // Reads the token that `needed` calls for, and the TLS files. It connects on the first call.
  static absl::StatusOr<std::unique_ptr<Client>> Create(const ClientOptions& options,
                                                        Privilege needed);
  virtual ~Client() = default;

  struct Sent {
    v1::UploadModelResponse result;
    Endpoint endpoint;
  };
  // Uploads the files, or only checks them if `name` is empty. Shows progress if standard error is
  // a terminal.
  virtual absl::StatusOr<Sent> Send(const ModelFiles& files, std::string_view name,
                                    const TrialFlags& trial) = 0;
  // Calls the unary RPC whose request has this type, in the service of its .proto file.
  virtual absl::Status Call(const google::protobuf::Message& request,
                            google::protobuf::Message& response) = 0;

  // How snippets reach this client's server, whose REST port that is.
  virtual Endpoint EndpointAt(int http_port) const = 0;

  virtual absl::StatusOr<bool> Ready() = 0;
  virtual absl::StatusOr<std::vector<ValueSpec>> Inputs(std::string_view name,
                                                        std::string_view version) = 0;

  struct Answer {
    std::string version;
    std::vector<NamedValue> outputs;
    // For each output, as InferOutput::class_labels.
    std::vector<std::string> class_labels;
  };
  // Uses the request's model, version, inputs, outputs and max_tokens.
  virtual absl::StatusOr<Answer> Infer(const InferRequest& request) = 0;
  // Like Infer, but asks for a stream, and calls `take` with each piece.
  virtual absl::Status InferInPieces(const InferRequest& request,
                                     absl::FunctionRef<void(const Answer&)> take) = 0;
};

}  // namespace onnxd
