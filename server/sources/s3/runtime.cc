#include "server/sources/s3/runtime.h"

#include <atomic>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/network_settings.h"

namespace onnxd::s3 {
namespace {

using OwnedString = std::unique_ptr<aws_string, decltype(aws_string_destroy)>;

std::string RegionOfProfile(aws_allocator* allocator) {
  const OwnedString path(aws_get_config_file_path(allocator, nullptr), aws_string_destroy);
  const OwnedString name(aws_get_profile_name(allocator, nullptr), aws_string_destroy);
  const OwnedString key(aws_string_new_from_c_str(allocator, "region"), aws_string_destroy);
  if (path == nullptr || name == nullptr) return "";
  aws_profile_collection* profiles =
      aws_profile_collection_new_from_file(allocator, path.get(), AWS_PST_CONFIG);
  if (profiles == nullptr) return "";
  const absl::Cleanup release = [&] { aws_profile_collection_release(profiles); };
  const aws_profile* profile = aws_profile_collection_get_profile(profiles, name.get());
  const aws_profile_property* region =
      profile == nullptr ? nullptr : aws_profile_get_property(profile, key.get());
  return region == nullptr ? "" : aws_string_c_str(aws_profile_property_get_value(region));
}

absl::StatusOr<std::string> FindRegion(aws_allocator* allocator) {
  std::string region = EnvironmentValue("AWS_REGION");
  if (region.empty()) region = EnvironmentValue("AWS_DEFAULT_REGION");
  if (region.empty()) region = RegionOfProfile(allocator);
  if (PercentEncode(region) != region) return Invalid("%s is not an AWS region", Quoted(region));
  return region.empty() ? "us-east-1" : region;
}

absl::StatusOr<aws_tls_ctx*> NewTlsContext(aws_allocator* allocator) {
  const std::string bundle = EnvironmentValue("AWS_CA_BUNDLE");
  const auto [file, folder] = bundle.empty() ? FindAuthorities() : Authorities{.file = bundle};
  aws_tls_ctx_options options{};
  aws_tls_ctx_options_init_default_client(&options, allocator);
  const absl::Cleanup clean_up = [&] { aws_tls_ctx_options_clean_up(&options); };
  aws_tls_ctx_options_set_minimum_tls_version(&options, AWS_IO_TLSv1_2);
  const bool has_authorities = aws_tls_ctx_options_override_default_trust_store_from_path(
                                   &options, folder.empty() ? nullptr : folder.c_str(),
                                   file.empty() ? nullptr : file.c_str()) == AWS_OP_SUCCESS;
  aws_tls_ctx* context = has_authorities ? aws_tls_client_ctx_new(allocator, &options) : nullptr;
  if (context != nullptr) return context;
  return LastError(absl::StrCat("read certificate authorities, in PEM form, from ", Quoted(file)));
}

absl::StatusOr<Runtime> Start() {
  if (!EnvironmentValue("TRITON_CLOUD_CREDENTIAL_PATH").empty()) {
    return Unsupported(
        "TRITON_CLOUD_CREDENTIAL_PATH is not read; unset it, and set AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
  }
  RETURN_IF_ERROR(OpenLibrary(ONNXD_AWS_S3, "an s3:// repository",
                              {ONNXD_AWS_FUNCTIONS(ONNXD_DEFERRED_SYMBOL)}));
  aws_allocator* allocator = aws_default_allocator();
  aws_s3_library_init(allocator);
  Runtime runtime;
  ASSIGN_OR_RETURN(runtime.region, FindRegion(allocator));
  ASSIGN_OR_RETURN(runtime.tls, NewTlsContext(allocator));

  const aws_event_loop_group_options loop_options{.loop_count = 1};
  aws_event_loop_group* loop = aws_event_loop_group_new(allocator, &loop_options);
  if (loop == nullptr) return LastError("start the S3 client's thread");
  const aws_host_resolver_default_options resolver_options{.max_entries = 16, .el_group = loop};
  const aws_client_bootstrap_options bootstrap_options{
      .event_loop_group = loop,
      .host_resolver = aws_host_resolver_new_default(allocator, &resolver_options)};
  runtime.bootstrap = aws_client_bootstrap_new(allocator, &bootstrap_options);
  if (runtime.bootstrap == nullptr) return LastError("start the S3 client");

  const aws_credentials_provider_chain_default_options chain{.bootstrap = runtime.bootstrap,
                                                             .tls_ctx = runtime.tls};
  runtime.credentials = aws_credentials_provider_new_chain_default(allocator, &chain);
  if (runtime.credentials == nullptr) return LastError("look for AWS credentials");
  return runtime;
}

}  // namespace

const absl::StatusOr<Runtime>& Runtime::Get() {
  static const auto& runtime = *new absl::StatusOr<Runtime>(Start());
  return runtime;
}

absl::StatusOr<bool> Runtime::HasCredentials(const RunControl& control) const {
  struct Answer {
    absl::Notification done;
    // Atomic for ThreadSanitizer, which cannot see into the prebuilt Notification.
    std::atomic<bool> found = false;
  };
  // The callback has a share of its own, since it may come after the wait has ended.
  using Share = std::shared_ptr<Answer>;
  const auto on_answer = [](aws_credentials* found, int /*error*/, void* data) {
    const std::unique_ptr<Share> share(static_cast<Share*>(data));
    (*share)->found = found != nullptr;
    (*share)->done.Notify();
  };
  const Share answer = std::make_shared<Answer>();
  auto* share = new Share(answer);
  if (aws_credentials_provider_get_credentials(credentials, on_answer, share) != AWS_OP_SUCCESS) {
    delete share;
    return false;
  }
  RETURN_IF_ERROR(Await(answer->done, control));
  return answer->found.load();
}

absl::Status LastError(std::string_view action) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot ", action, ": ", aws_error_str(aws_last_error())));
}

absl::Status Await(const absl::Notification& done, const RunControl& control) {
  while (!done.WaitForNotificationWithTimeout(absl::Milliseconds(20))) {
    RETURN_IF_ERROR(control.Check());
  }
  return absl::OkStatus();
}

}  // namespace onnxd::s3
