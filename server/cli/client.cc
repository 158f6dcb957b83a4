#include "server/cli/client.h"

#include <grpcpp/grpcpp.h>

#include <chrono>

#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "inference.grpc.pb.h"
#include "onnxd/v1/admin.grpc.pb.h"

#include "server/api/wire_tensor.h"
#include "server/cli/progress.h"
#include "server/cli/token.h"

namespace onnxd {
namespace {

template <typename Messages>
std::vector<Finding> FindingsOf(const Messages& messages) {
  std::vector<Finding> findings;
  for (const v1::Finding& message : messages) {
    findings.push_back({message.severity() == "warning" ? Severity::kWarning : Severity::kError,
                        message.code(), message.place(), message.path(), message.message(),
                        message.advice()});
  }
  return findings;
}

template <typename Messages>
std::vector<ValueSpec> SpecsOf(const Messages& messages) {
  std::vector<ValueSpec> specs;
  for (const v1::ValueSpec& message : messages) {
    ValueSpec& spec = specs.emplace_back(
        ValueSpec{.name = message.name(),
                  .kind = message.kind() == "sequence" ? ValueKind::kSequence : ValueKind::kTensor,
                  .optional = message.optional(),
                  .has_default = message.has_default(),
                  .has_rank = message.has_rank(),
                  .shape = Shape(message.shape().begin(), message.shape().end()),
                  .dim_names = {message.dim_names().begin(), message.dim_names().end()}});
    spec.dim_names.resize(spec.shape.size());
    for (int number = 0; number < kDTypeCount; ++number) {
      const auto dtype = static_cast<DType>(number);
      if (DTypeName(dtype) == message.dtype()) spec.dtype = dtype;
    }
  }
  return specs;
}

Report ReportOf(const v1::Report& message) {
  const v1::ModelSummary& summary = message.summary();
  return {.findings = FindingsOf(message.findings()),
          .summary = {
              .producer = summary.producer(),
              .ir_version = summary.ir_version(),
              .opsets = {summary.opsets().begin(), summary.opsets().end()},
              .inputs = SpecsOf(summary.inputs()),
              .outputs = SpecsOf(summary.outputs()),
              .operators = {summary.operators().begin(), summary.operators().end()},
              .parameters = summary.parameters(),
              .parameter_bytes = summary.parameter_bytes(),
              .flops = summary.flops(),
              .activation_bytes = summary.activation_bytes(),
              .batching = {summary.batching().rows_independent(), summary.batching().obstacle()}}};
}

bool UsesTls(const ClientOptions& options) {
  return options.tls || !options.ca_file.empty() || !options.certificate_file.empty();
}

absl::StatusOr<std::string> TokenFor(const ClientOptions& options, Privilege needed) {
  ASSIGN_OR_RETURN(std::string token, ReadToken(options.token_file, "ONNXD_ADMIN_TOKEN"));
  if (needed == Privilege::kAdmin) return token;
  ASSIGN_OR_RETURN(std::string lesser, ReadToken(options.token_file, "ONNXD_INFERENCE_TOKEN"));
  return lesser.empty() ? token : lesser;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(
    const ClientOptions& options) {
  if (options.certificate_file.empty() != options.key_file.empty()) {
    return Invalid("a client certificate needs both --tls-cert-file and --tls-key-file");
  }
  if (!UsesTls(options)) return grpc::InsecureChannelCredentials();
  const auto read = [](const std::string& file) { return file.empty() ? "" : ReadTextFile(file); };
  grpc::SslCredentialsOptions tls;
  ASSIGN_OR_RETURN(tls.pem_root_certs, read(options.ca_file));
  ASSIGN_OR_RETURN(tls.pem_cert_chain, read(options.certificate_file));
  ASSIGN_OR_RETURN(tls.pem_private_key, read(options.key_file));
  return grpc::SslCredentials(tls);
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
    const auto channel = grpc::CreateCustomChannel(options_.server, credentials, arguments);
    admin_ = v1::Admin::NewStub(channel);
    inference_ = inference::GRPCInferenceService::NewStub(channel);
  }

  absl::StatusOr<Sent> Send(const ModelFiles& files, std::string_view name) override {
    const auto context = NewContext();
    if (name.empty()) {
      v1::CheckModelResponse response;
      RETURN_IF_ERROR(Stream(files, {}, *context, *admin_->CheckModel(context.get(), &response)));
      return Sent{{.report = ReportOf(response.report())}, EndpointAt(response.http_port())};
    }
    v1::UploadModelRequest first;
    first.set_name(name);
    v1::UploadModelResponse response;
    RETURN_IF_ERROR(Stream(files, first, *context, *admin_->UploadModel(context.get(), &response)));
    return Sent{
        {ReportOf(response.report()), response.version(), response.unchanged(), response.sha256()},
        EndpointAt(response.http_port())};
  }

  absl::StatusOr<std::vector<IndexEntry>> ListModels(std::string_view name) override {
    v1::ListModelsRequest request;
    request.set_name(name);
    v1::ListModelsResponse response;
    RETURN_IF_ERROR(FromGrpc(admin_->ListModels(NewContext().get(), request, &response)));
    std::vector<IndexEntry> index;
    for (const v1::ModelVersion& model : response.models()) {
      const ModelState state = model.state() == "READY"     ? ModelState::kReady
                               : model.state() == "LOADING" ? ModelState::kLoading
                                                            : ModelState::kUnavailable;
      index.push_back({model.name(), model.version(), state, model.reason(), model.active(),
                       model.pinned(), model.sha256(), model.bytes(), model.modified(),
                       FindingsOf(model.findings())});
    }
    return index;
  }

  absl::StatusOr<std::vector<int64_t>> Delete(std::string_view name, int64_t version) override {
    v1::DeleteModelRequest request;
    request.set_name(name);
    request.set_version(version);
    v1::DeleteModelResponse response;
    RETURN_IF_ERROR(FromGrpc(admin_->DeleteModel(NewContext().get(), request, &response)));
    return std::vector(response.versions().begin(), response.versions().end());
  }

  absl::StatusOr<int64_t> Rollback(std::string_view name, int64_t version, bool unpin) override {
    v1::RollbackModelRequest request;
    request.set_name(name);
    request.set_version(version);
    request.set_unpin(unpin);
    v1::RollbackModelResponse response;
    RETURN_IF_ERROR(FromGrpc(admin_->RollbackModel(NewContext().get(), request, &response)));
    return response.version();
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
    for (const auto& [name, classification] : wanted.outputs) {
      auto& output = *request.add_outputs();
      output.set_name(name);
      if (classification == 0) continue;
      (*output.mutable_parameters())["classification"].set_int64_param(classification);
    }
    inference::ModelInferResponse response;
    RETURN_IF_ERROR(FromGrpc(inference_->ModelInfer(NewContext().get(), request, &response)));
    if (response.raw_output_contents_size() != response.outputs_size()) {
      return absl::InternalError("the server did not answer with raw tensors");
    }
    Answer answer{.version = response.model_version()};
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
      return {same.code(), absl::StrCat(same.message(),
                                        ". Give --token-file, or set "
                                        "ONNXD_ADMIN_TOKEN or ONNXD_INFERENCE_TOKEN")};
    }
    if (!absl::IsUnavailable(same) || !absl::StrContains(same.message(), "failed to connect")) {
      return same;
    }
    return absl::UnavailableError(absl::StrFormat(
        "cannot reach a server at %s. Is `onnxd serve` running, with that as its gRPC port, and %s "
        "TLS? (%s)",
        options_.server, UsesTls(options_) ? "with" : "without", same.message()));
  }

  Endpoint EndpointAt(int http_port) const {
    return {.address = http_port == 0 ? "" : absl::StrCat(host_, ":", http_port),
            .tls = UsesTls(options_),
            .token = !token_.empty()};
  }

  template <typename Request>
  absl::Status Stream(const ModelFiles& files, std::type_identity_t<Request> request,
                      grpc::ClientContext& context, grpc::ClientWriter<Request>& writer) const {
    int64_t total = 0;
    for (const auto& [name, path] : files) {
      std::error_code error;
      const uintmax_t size = std::filesystem::file_size(path, error);
      if (!error) total += static_cast<int64_t>(size);
    }
    request.set_total_bytes(total);
    Progress progress(total);
    // Once a write fails, the reason is in the call's status.
    const auto write = [&] {
      const bool written = writer.Write(request);
      request.Clear();
      return written ? absl::OkStatus() : absl::AbortedError("");
    };
    absl::Status sent;
    for (auto file = files.begin(); file != files.end() && sent.ok(); ++file) {
      request.mutable_chunk()->set_path(file->first);
      sent = write();
      if (!sent.ok()) break;
      sent = ReadInPieces(file->second, [&](std::string_view piece) {
        request.mutable_chunk()->set_data(piece);
        progress.Add(std::ssize(piece));
        return write();
      });
    }
    const bool unreadable = !sent.ok() && !absl::IsAborted(sent);
    // The server must not take a part of the files for the whole.
    if (unreadable) context.TryCancel();
    if (sent.ok()) writer.WritesDone();
    const absl::Status status = FromGrpc(writer.Finish());
    return unreadable ? absl::InvalidArgumentError(sent.message()) : status;
  }

  ClientOptions options_;
  std::string host_;
  std::string token_;
  std::unique_ptr<v1::Admin::Stub> admin_;
  std::unique_ptr<inference::GRPCInferenceService::Stub> inference_;
};

}  // namespace

std::vector<Flag> WithClientFlags(std::vector<Flag> flags, ClientOptions& options) {
  // A command that works without a server by default must not be sent to one by a variable.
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
