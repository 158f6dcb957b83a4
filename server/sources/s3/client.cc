#include "server/sources/s3/client.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/memory.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/sources/s3/replies.h"
#include "server/sources/s3/runtime.h"

namespace onnxd::s3 {
namespace {

constexpr uint32_t kConnections = 4;
// The library buffers up to four parts for each connection.
constexpr int64_t kBufferedParts = int64_t{4} * kConnections;
// A request is tried twice here, so a silent endpoint fails it in about 10 s.
constexpr uint32_t kSilenceSeconds = 4;

// The buffers take up to 64 MiB, or an eighth of a smaller budget.
int64_t PartBytes() {
  constexpr int64_t kStep = 128 << 10;
  return std::clamp<int64_t>(MemoryBudget() / 8 / kBufferedParts / kStep * kStep, kStep, 4 << 20);
}

void AddHeaders(const aws_http_headers* headers, Reply& reply) {
  for (size_t i = 0; headers != nullptr && i < aws_http_headers_count(headers); ++i) {
    aws_http_header header{};
    aws_http_headers_get_index(headers, i, &header);
    reply.headers[absl::AsciiStrToLower(View(header.name))] = View(header.value);
  }
}

absl::Status StatusOf(const aws_s3_meta_request_result& result, Reply& reply) {
  const int error = result.error_code;
  if (error == AWS_ERROR_SUCCESS) return absl::OkStatus();
  if (error == AWS_ERROR_S3_RESPONSE_CHECKSUM_MISMATCH) {
    return absl::DataLossError("the download does not match S3's checksum");
  }
  const int http = result.response_status;
  if (error == AWS_ERROR_S3_OBJECT_MODIFIED || http == 412) {
    return absl::AbortedError("it has changed since it was listed");
  }
  if (http < 300) return absl::UnavailableError(aws_error_str(error));

  const aws_byte_buf* body = result.error_response_body;
  const std::string code =
      body == nullptr ? "" : ParseErrorCode(View(aws_byte_cursor_from_buf(body)));
  std::string message = absl::StrCat("S3 answered ", http, code.empty() ? "" : " ", code);
  AddHeaders(result.error_response_headers, reply);
  const std::string& region = reply.headers["x-amz-bucket-region"];
  if (!region.empty() && (http == 301 || code == "AuthorizationHeaderMalformed")) {
    absl::StrAppend(&message, "; set AWS_REGION to the bucket's region, ", Quoted(region));
  }
  const bool may_pass = http >= 500 || http == 429 || http == 408 || code == "RequestTimeout";
  return {may_pass      ? absl::StatusCode::kUnavailable
          : http == 403 ? absl::StatusCode::kPermissionDenied
                        : absl::StatusCode::kFailedPrecondition,
          message};
}

// A request in progress. The library's callbacks keep it alive after a caller has given up.
struct Transfer {
  static int OnHeaders(aws_s3_meta_request*, const aws_http_headers* headers, int, void* data) {
    Transfer& self = *static_cast<Transfer*>(data);
    const absl::MutexLock lock(self.mutex);
    AddHeaders(headers, self.reply);
    return AWS_OP_SUCCESS;
  }

  static int OnBody(aws_s3_meta_request*, const aws_byte_cursor* body, uint64_t, void* data) {
    Transfer& self = *static_cast<Transfer*>(data);
    const absl::MutexLock lock(self.mutex);
    if (self.status.ok()) self.status = self.consume(View(*body));
    if (self.status.ok()) return AWS_OP_SUCCESS;
    aws_raise_error_private(
        AWS_ERROR_S3_CANCELED);  // aws_raise_error is inline, and would link it.
    return AWS_OP_ERR;
  }

  static void OnFinish(aws_s3_meta_request*, const aws_s3_meta_request_result* result, void* data) {
    const std::shared_ptr<Transfer> self = std::move(static_cast<Transfer*>(data)->keep_alive);
    const absl::MutexLock lock(self->mutex);
    self->status.Update(StatusOf(*result, self->reply));
    self->reply.checksum_matched = result->did_validate;
    self->done.Notify();
  }

  std::function<absl::Status(std::string_view)> consume;
  std::shared_ptr<Transfer> keep_alive;
  absl::Notification done;
  absl::Mutex mutex;
  // Once this is an error, `consume` is not called.
  absl::Status status ABSL_GUARDED_BY(mutex);
  Reply reply ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::StatusOr<Client> Client::Create(const std::optional<Url>& endpoint) {
  RETURN_IF_ERROR(Runtime::Get().status());
  const Runtime& runtime = *Runtime::Get();
  Client client;
  client.runtime_ = &runtime;
  client.endpoint_ =
      endpoint.value_or(Url{.scheme = "https",
                            .host = absl::StrCat("s3.", runtime.region, ".amazonaws.com",
                                                 runtime.region.starts_with("cn-") ? ".cn" : ""),
                            .port = 443});

  aws_tls_connection_options tls{};
  aws_tls_connection_options_init_from_ctx(&tls, runtime.tls);
  const aws_exponential_backoff_retry_options backoff{
      .el_group = runtime.bootstrap->event_loop_group,
      .max_retries = 1,
      .backoff_scale_factor_ms = 50,
      .jitter_mode = AWS_EXPONENTIAL_BACKOFF_JITTER_FULL};
  aws_retry_strategy* retries =
      aws_retry_strategy_new_exponential_backoff(aws_default_allocator(), &backoff);
  const absl::Cleanup release = [&] {
    aws_retry_strategy_release(retries);
    aws_tls_connection_options_clean_up(&tls);
  };
  aws_http_connection_monitoring_options silence{
      .minimum_throughput_bytes_per_second = 1,
      .allowable_throughput_failure_interval_seconds = kSilenceSeconds};
  const bool is_https = client.endpoint_.scheme == "https";

  aws_signing_config_aws signing{.config_type = AWS_SIGNING_CONFIG_AWS};
  aws_s3_init_default_signing_config(&signing, Cursor(runtime.region), runtime.credentials);

  aws_s3_client_config config{};
  config.signing_config = &signing;
  config.region = Cursor(runtime.region);
  config.client_bootstrap = runtime.bootstrap;
  config.tls_mode = is_https ? AWS_MR_TLS_ENABLED : AWS_MR_TLS_DISABLED;
  config.tls_connection_options = is_https ? &tls : nullptr;
  config.part_size = PartBytes();
  config.max_active_connections_override = kConnections;
  config.throughput_target_gbps = 10;
  config.retry_strategy = retries;
  config.connect_timeout_ms = kSilenceSeconds * 1000;
  config.monitoring_options = &silence;
  aws_s3_client* made = aws_s3_client_new(aws_default_allocator(), &config);
  if (made == nullptr) return LastError("start the S3 client");
  client.client_.reset(made, aws_s3_client_release);
  return client;
}

absl::StatusOr<Reply> Client::Get(const Request& request, const RunControl& control) const {
  ASSIGN_OR_RETURN(const Reservation buffers,
                   Reservation::Make(std::min(request.bytes, kBufferedParts * PartBytes())));
  aws_allocator* allocator = aws_default_allocator();
  aws_uri uri{};
  const std::string origin = endpoint_.Origin();
  const aws_byte_cursor origin_cursor = Cursor(origin);
  if (aws_uri_init_parse(&uri, allocator, &origin_cursor) != AWS_OP_SUCCESS) {
    return LastError("read the endpoint");
  }
  aws_http_message* message = aws_http_message_new_request(allocator);
  aws_credentials* anonymous = aws_credentials_new_anonymous(allocator);
  const absl::Cleanup release = [&] {
    aws_credentials_release(anonymous);
    aws_http_message_release(message);
    aws_uri_clean_up(&uri);
  };
  aws_http_message_set_request_method(message, Cursor("GET"));
  aws_http_message_set_request_path(message, Cursor(request.target));
  aws_http_headers* headers = aws_http_message_get_headers(message);
  aws_http_headers_set(headers, Cursor("Host"), Cursor(endpoint_.Authority()));
  if (!request.etag.empty()) {
    aws_http_headers_set(headers, Cursor("If-Match"), Cursor(request.etag));
  }

  aws_signing_config_aws signing{.config_type = AWS_SIGNING_CONFIG_AWS};
  aws_s3_init_default_signing_config(&signing, Cursor(runtime_->region), runtime_->credentials);
  if (!request.is_signed) {
    signing.credentials_provider = nullptr;
    signing.credentials = anonymous;
  }
  aws_s3_checksum_config checksums{};
  checksums.validate_response_checksum = request.operation == "GetObject";

  const auto transfer = std::make_shared<Transfer>();
  transfer->consume = request.consume;
  transfer->keep_alive = transfer;
  aws_s3_meta_request_options options{};
  options.type = request.bytes > PartBytes() ? AWS_S3_META_REQUEST_TYPE_GET_OBJECT
                                             : AWS_S3_META_REQUEST_TYPE_DEFAULT;
  options.operation_name = Cursor(request.operation);
  options.signing_config = &signing;
  options.message = message;
  options.checksum_config = &checksums;
  options.endpoint = &uri;
  options.user_data = transfer.get();
  options.headers_callback = Transfer::OnHeaders;
  options.body_callback = Transfer::OnBody;
  options.finish_callback = Transfer::OnFinish;
  aws_s3_meta_request* running = aws_s3_client_make_meta_request(client_.get(), &options);
  if (running == nullptr) {
    transfer->keep_alive = nullptr;
    return LastError("make the request");
  }
  const absl::Status waited = Await(transfer->done, control);
  if (!waited.ok()) aws_s3_meta_request_cancel(running);
  aws_s3_meta_request_release(running);

  const absl::MutexLock lock(transfer->mutex);
  if (!waited.ok()) transfer->status = waited;
  RETURN_IF_ERROR(transfer->status);
  return transfer->reply;
}

}  // namespace onnxd::s3
