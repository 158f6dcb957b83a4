// Server reflection. The library's own service cannot be made to require a token, and keeps threads
// polling.
#include <google/protobuf/descriptor.pb.h>

#include <array>

#include "engine/base/text.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "inference.pb.h"
#include "onnxd/v1/admin.pb.h"
#include "server/grpc/router.h"

namespace onnxd {
namespace {

namespace reflection = grpc::reflection::v1;
using google::protobuf::FileDescriptor;

void AddWithImports(const FileDescriptor& file, reflection::FileDescriptorResponse& out) {
  google::protobuf::FileDescriptorProto described;
  file.CopyTo(&described);
  file.CopyJsonNameTo(&described);
  out.add_file_descriptor_proto(described.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i) AddWithImports(*file.dependency(i), out);
}

void Answer(const reflection::ServerReflectionRequest& request,
            reflection::ServerReflectionResponse& response) {
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  if (request.has_list_services()) {
    for (const auto* message :
         {inference::ModelInferRequest::descriptor(), v1::Report::descriptor(),
          grpc::health::v1::HealthCheckRequest::descriptor(),
          reflection::ServerReflectionRequest::descriptor()}) {
      response.mutable_list_services_response()->add_service()->set_name(
          message->file()->service(0)->full_name());
    }
    return;
  }
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  const FileDescriptor* file = nullptr;
  if (request.has_file_by_filename()) file = pool.FindFileByName(request.file_by_filename());
  if (request.has_file_containing_symbol()) {
    file = pool.FindFileContainingSymbol(request.file_containing_symbol());
  }
  if (file != nullptr) {
    AddWithImports(*file, *response.mutable_file_descriptor_response());
    return;
  }
  response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
  response.mutable_error_response()->set_error_message(
      "there is no " + Quoted(request.file_by_filename() + request.file_containing_symbol()));
}

class ReflectionStream final : public Stream {
 public:
  void Begin() override { Read(); }

  // Tools keep this stream open for as long as they run. A stream that is being answered ends
  // once that reply is written.
  void Drain() override {
    draining_ = true;
    if (ClaimCall()) Finish({grpc::StatusCode::UNAVAILABLE, "the server is stopping"});
  }

 private:
  void Read() {
    const absl::MutexLock lock(mutex_);
    StartRead(&bytes_);
    reading_ = true;
  }

  // A completed read and Drain can race. Only the first of them may continue the call.
  bool ClaimCall() {
    const absl::MutexLock lock(mutex_);
    return std::exchange(reading_, false);
  }

  void OnReadDone(bool ok) override {
    if (!ClaimCall()) return;
    if (!ok) return Finish(grpc::Status::OK);
    reflection::ServerReflectionRequest request;
    const absl::StatusOr<Reservation> memory = Parse(bytes_, request, kMaxProbeBytes);
    if (!memory.ok()) return Finish(ToGrpc(memory.status()));
    reflection::ServerReflectionResponse response;
    Answer(request, response);
    absl::StatusOr<grpc::ByteBuffer> reply = Serialize(response);
    if (!reply.ok()) return Finish(ToGrpc(reply.status()));
    bytes_.Swap(&*reply);
    StartWrite(&bytes_);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::CANCELLED);
    bytes_.Clear();
    // The call may end on another thread as soon as the read has started.
    const auto keep_alive = shared_from_this();
    Read();
    if (draining_) Drain();
  }

  std::atomic<bool> draining_ = false;
  grpc::ByteBuffer bytes_;
  absl::Mutex mutex_;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void AddReflectionService(Router& router) {
  for (const std::string_view version : {"v1", "v1alpha"}) {
    router.AddStream(
        absl::StrCat("/grpc.reflection.", version, ".ServerReflection/ServerReflectionInfo"),
        Privilege::kInference, [](RpcCall&) { return std::make_shared<ReflectionStream>(); });
  }
}

}  // namespace onnxd
