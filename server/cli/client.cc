#include "server/cli/client.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <future>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "inference.grpc.pb.h"
#include "onnxd/v1/admin.grpc.pb.h"
#include "server/api/wire_tensor.h"
#include "server/cli/progress.h"
#include "server/cli/token.h"

namespace onnxd {
namespace {

using google::protobuf::Message;

absl::StatusOr<std::string> TokenFor(const ClientOptions& options, Privilege needed) {
  ASSIGN_OR_RETURN(std::string token, ReadToken(options.token_file, "ONNXD_ADMIN_TOKEN"));
  if (needed == Privilege::kAdmin) return token;
  ASSIGN_OR_RETURN(std::string lesser, ReadToken(options.token_file, "ONNXD_INFERENCE_TOKEN"));
  return lesser.empty() ? token : lesser;
}

std::shared_ptr<grpc::ChannelCredentials> UnverifiedCredentials(const ClientOptions& options) {
  namespace security = grpc::experimental;
  security::TlsChannelCredentialsOptions tls;
  tls.set_verify_server_certs(false);
  tls.set_check_call_host(false);
  tls.set_certificate_verifier(std::make_shared<security::NoOpCertificateVerifier>());
  if (!options.certificate_file.empty()) {
    constexpr unsigned kRereadSeconds = 60;
    tls.set_identity_certificate_provider(
        std::make_shared<security::FileWatcherCertificateProvider>(
            options.key_file, options.certificate_file, kRereadSeconds));
  }
  return security::TlsCredentials(tls);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(
    const ClientOptions& options) {
  if (options.certificate_file.empty() != options.key_file.empty()) {
    return Invalid("a client certificate needs both --tls-cert-file and --tls-key-file");
  }
  if (!options.UsesTls()) return grpc::InsecureChannelCredentials();
  if (!options.verify_server) return UnverifiedCredentials(options);
  const auto read = [](const std::string& file) { return file.empty() ? "" : ReadTextFile(file); };
  grpc::SslCredentialsOptions tls;
  ASSIGN_OR_RETURN(tls.pem_root_certs, read(options.ca_file));
  ASSIGN_OR_RETURN(tls.pem_cert_chain, read(options.certificate_file));
  ASSIGN_OR_RETURN(tls.pem_private_key, read(options.key_file));
  return grpc::SslCredentials(tls);
}

absl::StatusOr<inference::ModelInferRequest> Encode(const InferRequest& wanted) {
  inference::ModelInferRequest request;
  request.set_model_name(wanted.model_name);
  request.set_model_version(wanted.model_version);
  for (const auto& [name, value] : wanted.inputs) {
    const Tensor& tensor = value.tensor();
    if (DatatypeName(tensor.dtype()).empty()) {
      return Invalid("input %s: the protocol cannot carry %v", Quoted(name), value.dtype());
    }
    auto& input = *request.add_inputs();
    input.set_name(name);
    input.set_datatype(DatatypeName(tensor.dtype()));
    input.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
    AppendRaw(tensor, *request.add_raw_input_contents());
  }
  for (const auto& [name, classification, in_graph_shape] : wanted.outputs) {
    auto& output = *request.add_outputs();
    output.set_name(name);
    if (classification == 0) continue;
    (*output.mutable_parameters())["classification"].set_int64_param(classification);
  }
  if (const std::optional<int64_t> max_tokens = wanted.task.generation.max_tokens) {
    (*request.mutable_parameters())["max_tokens"].set_int64_param(*max_tokens);
  }
  return request;
}

absl::StatusOr<Client::Answer> Decode(const inference::ModelInferResponse& response) {
  if (response.raw_output_contents_size() != response.outputs_size()) {
    return absl::InternalError("the server did not answer with raw tensors");
  }
  Client::Answer answer{.version = response.model_version()};
  for (int i = 0; i < response.outputs_size(); ++i) {
    const auto& output = response.outputs(i);
    ASSIGN_OR_RETURN(const DType dtype, ParseDatatype(output.datatype()));
    ASSIGN_OR_RETURN(const Tensor borrowed,
                     TensorFromRaw(dtype, output.shape(), response.raw_output_contents(i)));
    ASSIGN_OR_RETURN(Tensor tensor, borrowed.Owned());
    answer.outputs.push_back({output.name(), std::move(tensor)});
    const auto labels = output.parameters().find(kClassLabelsParameter);
    answer.class_labels.push_back(
        labels == output.parameters().end() ? "" : labels->second.string_param());
  }
  return answer;
}

class GrpcClient final : public Client {
 public:
  GrpcClient(ClientOptions options, std::string token,
             const std::shared_ptr<grpc::ChannelCredentials>& credentials)
      : options_(std::move(options)), token_(std::move(token)) {
    const size_t colon = options_.server.rfind(':');
    const bool has_port = colon != std::string::npos && !options_.server.ends_with(']');
    host_ = options_.server.substr(0, has_port ? colon : std::string::npos);
    if (!has_port) options_.server += ":8001";
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    // A proxy from the environment cannot reach this machine's loopback.
    if (host_ == "localhost" || host_ == "[::1]" || host_.starts_with("127.")) {
      arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    }
    channel_ = grpc::CreateCustomChannel(options_.server, credentials, arguments);
    admin_ = v1::Admin::NewStub(channel_);
    inference_ = inference::GRPCInferenceService::NewStub(channel_);
  }

  absl::StatusOr<Sent> Send(const ModelFiles& files, std::string_view name,
                            const TrialFlags& trial) override {
    // An older server would ignore the trial, and give the new version all the traffic.
    if (v1::PromoteModelResponse none;
        trial.any() && absl::IsUnimplemented(Call(v1::PromoteModelRequest(), none))) {
      return absl::UnimplementedError("the server's release has no canaries or shadows");
    }
    const auto context = NewContext();
    if (name.empty()) {
      v1::CheckModelResponse response;
      v1::CheckModelRequest first;
      first.set_example(true);
      RETURN_IF_ERROR(
          Stream(files, first, *context, *admin_->CheckModel(context.get(), &response)));
      Sent sent{.endpoint = EndpointAt(response.http_port())};
      sent.result.mutable_report()->Swap(response.mutable_report());
      if (response.has_example()) *sent.result.mutable_example() = response.example();
      return sent;
    }
    v1::UploadModelRequest first;
    first.set_name(name);
    first.set_canary_percent(trial.canary_percent);
    first.set_shadow(trial.shadow);
    first.set_example(true);
    v1::UploadModelResponse response;
    RETURN_IF_ERROR(Stream(files, first, *context, *admin_->UploadModel(context.get(), &response)));
    return Sent{response, EndpointAt(response.http_port())};
  }

  absl::Status Call(const Message& request, Message& response) override {
    const google::protobuf::ServiceDescriptor& service =
        *request.GetDescriptor()->file()->service(0);
    const std::string_view rpc = absl::StripSuffix(request.GetDescriptor()->name(), "Request");
    const auto context = NewContext();
    const auto done = std::make_shared<std::promise<grpc::Status>>();
    std::future<grpc::Status> status = done->get_future();
    grpc::TemplatedGenericStub<Message, Message> stub(channel_);
    stub.UnaryCall(context.get(), absl::StrCat("/", service.full_name(), "/", rpc), {}, &request,
                   &response, [done](const grpc::Status& result) { done->set_value(result); });
    return FromGrpc(status.get());
  }

  absl::StatusOr<bool> Ready() override {
    inference::ServerReadyResponse response;
    RETURN_IF_ERROR(FromGrpc(inference_->ServerReady(NewContext().get(), {}, &response)));
    return response.ready();
  }

  absl::StatusOr<std::vector<ValueSpec>> Inputs(std::string_view name,
                                                std::string_view version) override {
    inference::ModelMetadataRequest request;
    request.set_name(name);
    request.set_version(version);
    inference::ModelMetadataResponse response;
    RETURN_IF_ERROR(FromGrpc(inference_->ModelMetadata(NewContext().get(), request, &response)));
    std::vector<ValueSpec> specs;
    for (const auto& input : response.inputs()) {
      specs.push_back({.name = input.name(),
                       .dtype = ParseDatatype(input.datatype()).value_or(DType::kUndefined),
                       .has_rank = true,
                       .shape = Shape(input.shape().begin(), input.shape().end()),
                       .dim_names = std::vector<std::string>(input.shape_size())});
    }
    return specs;
  }

  absl::StatusOr<Answer> Infer(const InferRequest& wanted) override {
    ASSIGN_OR_RETURN(const inference::ModelInferRequest request, Encode(wanted));
    inference::ModelInferResponse response;
    RETURN_IF_ERROR(FromGrpc(inference_->ModelInfer(NewContext().get(), request, &response)));
    return Decode(response);
  }

  absl::Status InferInPieces(const InferRequest& wanted,
                             absl::FunctionRef<void(const Answer&)> take) override {
    ASSIGN_OR_RETURN(inference::ModelInferRequest request, Encode(wanted));
    (*request.mutable_parameters())["stream"].set_bool_param(true);
    const auto context = NewContext();
    // An error then ends the call with its status code.
    context->AddMetadata("triton_grpc_error", "true");
    const auto call = inference_->ModelStreamInfer(context.get());
    call->WriteLast(request, {});
    absl::Status decoded;
    for (inference::ModelStreamInferResponse message; decoded.ok() && call->Read(&message);) {
      const absl::StatusOr<Answer> piece = Decode(message.infer_response());
      decoded = piece.status();
      decoded.ok() ? take(*piece) : context->TryCancel();
    }
    decoded.Update(FromGrpc(call->Finish()));
    return decoded;
  }

  Endpoint EndpointAt(int http_port) const override {
    return {.address = http_port == 0 ? "" : absl::StrCat(host_, ":", http_port),
            .grpc_address = options_.server,
            .tls = options_.UsesTls(),
            .token = !token_.empty(),
            .ca_file = options_.ca_file,
            .certificate_file = options_.certificate_file,
            .key_file = options_.key_file};
  }

 private:
  std::unique_ptr<grpc::ClientContext> NewContext() const {
    auto context = std::make_unique<grpc::ClientContext>();
    if (!token_.empty()) context->AddMetadata("authorization", "Bearer " + token_);
    if (options_.timeout_seconds > 0) {
      const std::chrono::duration<double> timeout(options_.timeout_seconds);
      context->set_deadline(std::chrono::system_clock::now() +
                            std::chrono::ceil<std::chrono::milliseconds>(timeout));
    }
    return context;
  }

  absl::Status FromGrpc(const grpc::Status& status) const {
    absl::Status same(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
    if (absl::IsUnauthenticated(same) && token_.empty()) {
      const bool needs_admin = absl::StrContains(same.message(), "admin token");
      return {same.code(),
              absl::StrCat(same.message(), ". Give --token-file, or set ",
                           needs_admin ? "ONNXD_ADMIN_TOKEN" : "ONNXD_INFERENCE_TOKEN")};
    }
    if (!absl::IsUnavailable(same) || !absl::StrContains(same.message(), "failed to connect")) {
      return same;
    }
    return absl::UnavailableError(absl::StrFormat(
        "cannot reach a server at %s. Is `onnxd serve` running, with that as its gRPC port, and %s "
        "TLS? (%s)",
        options_.server, options_.UsesTls() ? "with" : "without", same.message()));
  }

  template <typename Request>
  absl::Status Stream(const ModelFiles& files, std::type_identity_t<Request> request,
                      grpc::ClientContext& context, grpc::ClientWriter<Request>& writer) const {
    int64_t total = 0;
    for (const auto& [name, file] : files) {
      total += Stat(file.path).value_or(FileInfo{}).bytes + std::ssize(file.content);
    }
    request.set_total_bytes(total);
    Progress progress(total, "", "sent; the server is checking it");
    // Once a write fails, the reason is in the call's status.
    const auto write = [&] {
      const bool written = writer.Write(request);
      request.Clear();
      return written ? absl::OkStatus() : absl::AbortedError("");
    };
    int64_t done = 0;
    const auto send = [&](std::string_view piece) {
      request.mutable_chunk()->set_data(piece);
      progress.Show(done += std::ssize(piece));
      return write();
    };
    absl::Status sent;
    for (auto file = files.begin(); file != files.end() && sent.ok(); ++file) {
      request.mutable_chunk()->set_path(file->first);
      sent = write();
      if (!sent.ok()) break;
      const auto& [path, content] = file->second;
      sent = path.empty() ? send(content) : ReadInPieces(path, send);
    }
    const bool unreadable = !sent.ok() && !absl::IsAborted(sent);
    // Cancel the call, so that the server does not treat a partial upload as complete.
    if (unreadable) context.TryCancel();
    if (sent.ok()) writer.WritesDone();
    const absl::Status status = FromGrpc(writer.Finish());
    return unreadable ? absl::InvalidArgumentError(sent.message()) : status;
  }

  ClientOptions options_;
  std::string host_;
  std::string token_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::Admin::Stub> admin_;
  std::unique_ptr<inference::GRPCInferenceService::Stub> inference_;
};

}  // namespace

std::vector<Flag> WithClientFlags(std::vector<Flag> flags, ClientOptions& options) {
  // A command that works without a server by default must not be sent to one by an environment
  // variable.
  const bool optional = options.server.empty();
  const std::vector<Flag> more = {
      {"--server", &options.server, optional ? "Have this server do it" : "The server's gRPC port",
       "HOST:PORT", false, optional ? "" : "ONNXD_SERVER"},
      {"--token-file", &options.token_file,
       "Holds the token. By default it is ONNXD_ADMIN_TOKEN or ONNXD_INFERENCE_TOKEN", "FILE"},
      {"--tls", &options.tls, "Use TLS, and trust the system's authorities"},
      {"--tls-ca-file", &options.ca_file, "Use TLS, and trust these authorities", "FILE"},
      {"--tls-cert-file", &options.certificate_file, "This client's certificate, for mutual TLS",
       "FILE"},
      {"--tls-key-file", &options.key_file, "Its key", "FILE"},
      {.names = "--timeout",
       .target = &options.timeout_seconds,
       .help = "Give up after this long",
       .value_name = "SECONDS",
       .max = 1e6}};
  for (const Flag& flag : more) flags.emplace_back(flag).group = "Server";
  return flags;
}

absl::StatusOr<std::unique_ptr<Client>> Client::Create(const ClientOptions& options,
                                                       Privilege needed) {
  if (options.server.empty() || absl::StrContains(options.server, '/')) {
    return Invalid("--server is %s; expected HOST:PORT, with the gRPC port",
                   Quoted(options.server));
  }
  ASSIGN_OR_RETURN(std::string token, needed == Privilege::kNone ? "" : TokenFor(options, needed));
  ASSIGN_OR_RETURN(const auto credentials, Credentials(options));
  return std::make_unique<GrpcClient>(options, std::move(token), credentials);
}

}  // namespace onnxd
