// Makes one call of a gRPC server in this process. The input is an InferTensorContents, used as a
// list of byte strings: the RPC's full name, and then its requests.
#include <google/protobuf/descriptor.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include "absl/strings/str_cat.h"
#include "inference.pb.h"
#include "server/grpc/grpc_server.h"
#include "tests/fuzz/fuzzed_api.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/fuzz/message_mutator.h"

namespace onnxd::fuzz {
namespace {

using google::protobuf::Message;
using google::protobuf::MethodDescriptor;

// Null if the input names no RPC.
const MethodDescriptor* Parse(const uint8_t* data, size_t size,
                              inference::InferTensorContents& call) {
  if (!call.ParseFromArray(data, static_cast<int>(size)) || call.bytes_contents().empty()) {
    return nullptr;
  }
  return google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(
      call.bytes_contents(0));
}

std::shared_ptr<grpc::Channel> Connect() {
  static GrpcServer* const server = GrpcServer::Start(FuzzedApi(),
                                                      {.grpc_port = 0,
                                                       .max_request_bytes = kMaxRequestBytes,
                                                       .idle_timeout = {},
                                                       .max_connection_age = {}},
                                                      /*http_port=*/0)
                                        ->release();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel(absl::StrCat("ipv4:127.0.0.1:", server->port()),
                                   grpc::InsecureChannelCredentials(), arguments);
}

void Call(const MethodDescriptor& method, const inference::InferTensorContents& requests) {
  static auto* const stub = new grpc::GenericStub(Connect());
  static auto* const queue = new grpc::CompletionQueue;
  const auto done = [] {
    void* tag = nullptr;
    bool ok = false;
    return queue->Next(&tag, &ok) && ok;
  };
  grpc::ClientContext context;
  const auto stream = stub->PrepareCall(
      &context, absl::StrCat("/", method.service()->full_name(), "/", method.name()), queue);
  stream->StartCall(nullptr);
  bool open = done();
  const int end = method.client_streaming() ? requests.bytes_contents_size() : 2;
  for (int i = 1; open && i < end; ++i) {
    const grpc::Slice bytes(i < requests.bytes_contents_size() ? requests.bytes_contents(i) : "");
    stream->Write(grpc::ByteBuffer(&bytes, 1), nullptr);
    open = done();
  }
  if (open) {
    stream->WritesDone(nullptr);
    done();
  }
  for (grpc::ByteBuffer response; stream->Read(&response, nullptr), done();) {
  }
  grpc::Status status;
  stream->Finish(&status, nullptr);
  done();
  RequireNotInternal({static_cast<absl::StatusCode>(status.error_code()), status.error_message()});
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  inference::InferTensorContents call;
  const MethodDescriptor* method = Parse(data, size, call);
  // A health watch never ends.
  if (method == nullptr || method->name() == "Watch") return -1;
  Call(*method, call);
  RestoreModels();
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  inference::InferTensorContents call;
  const MethodDescriptor* method = Parse(data, size, call);
  if (method == nullptr) return LLVMFuzzerMutate(data, size, max_size);
  MessageMutator random(seed);
  auto& parts = *call.mutable_bytes_contents();
  if (parts.size() == 1 || (method->client_streaming() && random.OneIn(10))) {
    parts.Add(parts.size() == 1 ? "" : std::string(parts[1 + random.Below(parts.size() - 1)]));
  }
  std::string& bytes = parts[1 + random.Below(parts.size() - 1)];
  const std::unique_ptr<Message> request(google::protobuf::MessageFactory::generated_factory()
                                             ->GetPrototype(method->input_type())
                                             ->New());
  if (random.OneIn(10) || !request->ParseFromString(bytes)) {
    bytes = random.Bytes(bytes);
  } else {
    random.Mutate(*request);
    bytes = request->SerializeAsString();
  }
  return WriteIfFits(call, data, size, max_size);
}

}  // namespace onnxd::fuzz
