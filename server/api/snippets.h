// Client calls (snippets) that send a model's example.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "onnxd/v1/admin.pb.h"
#include "server/common/json_writer.h"

namespace onnxd {

// How a client reaches the server.
struct Endpoint {
  // Of the REST port and of the gRPC port. Each is empty if that port is off.
  std::string address = "127.0.0.1:8000";
  std::string grpc_address = "127.0.0.1:8001";
  bool tls = false;
  // If set, the snippets send $ONNXD_INFERENCE_TOKEN.
  bool token = false;
  // The client's PEM files, where it has any.
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
};

// Each is empty if its port is off, and all are if the protocol cannot carry one of the inputs.
struct Snippets {
  // Calls of the inference protocol.
  std::string curl;
  std::string python;
  std::string grpcurl;
  // A curl call to the route of the model's task, if it has one.
  std::string task;
};

// With version 0, the calls name no version.
Snippets MakeSnippets(std::string_view model, int64_t version, const v1::Example& example,
                      const Endpoint& endpoint);

// The calls under their headings, not indented, so that they work as pasted. Unless `all` is set,
// it has only the one or two that most users want.
std::string SnippetsText(const Snippets& snippets, const v1::Example& example, bool all);

// "example" and "snippets", into an open object.
void WriteExampleMembers(const Snippets& snippets, const v1::Example& example, JsonWriter& json);

// "curl URL", with the endpoint's token and TLS files.
std::string CurlCommand(const Endpoint& endpoint, std::string_view path);

// Quotes `text` as one word for a POSIX shell.
std::string ShellWord(std::string_view text);

}  // namespace onnxd
