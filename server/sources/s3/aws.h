// The functions of the AWS Common Runtime. Runtime::Get opens its libraries, and none of them may
// be called until that has succeeded.
#pragma once

#include <aws/auth/credentials.h>
#include <aws/common/byte_buf.h>
#include <aws/common/string.h>
#include <aws/common/uri.h>
#include <aws/common/xml_parser.h>
#include <aws/http/connection.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/retry_strategy.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3.h>
#include <aws/s3/s3_client.h>
#include <aws/sdkutils/aws_profile.h>

#include "server/common/deferred_library.h"

// clang-format off
#define ONNXD_AWS_FUNCTIONS(X) \
  X(aws_byte_buf_append_unescaped_xml) X(aws_byte_buf_clean_up) X(aws_byte_buf_init) \
  X(aws_byte_cursor_from_array) X(aws_byte_cursor_from_buf) X(aws_client_bootstrap_new) \
  X(aws_credentials_new_anonymous) X(aws_credentials_provider_get_credentials) \
  X(aws_credentials_provider_new_chain_default) X(aws_credentials_release) \
  X(aws_default_allocator) X(aws_error_str) X(aws_event_loop_group_new) \
  X(aws_get_config_file_path) X(aws_get_profile_name) X(aws_host_resolver_new_default) \
  X(aws_http_headers_count) X(aws_http_headers_get_index) X(aws_http_headers_set) \
  X(aws_http_message_get_headers) X(aws_http_message_new_request) X(aws_http_message_release) \
  X(aws_http_message_set_request_method) X(aws_http_message_set_request_path) X(aws_last_error) \
  X(aws_profile_collection_get_profile) X(aws_profile_collection_new_from_file) \
  X(aws_profile_collection_release) X(aws_profile_get_property) X(aws_profile_property_get_value) \
  X(aws_raise_error_private) X(aws_retry_strategy_new_exponential_backoff) \
  X(aws_retry_strategy_release) X(aws_s3_client_make_meta_request) X(aws_s3_client_new) \
  X(aws_s3_client_release) X(aws_s3_init_default_signing_config) X(aws_s3_library_init) \
  X(aws_s3_meta_request_cancel) X(aws_s3_meta_request_release) X(aws_string_destroy) \
  X(aws_string_new_from_c_str) X(aws_tls_client_ctx_new) X(aws_tls_connection_options_clean_up) \
  X(aws_tls_connection_options_init_from_ctx) X(aws_tls_ctx_options_clean_up) \
  X(aws_tls_ctx_options_init_default_client) \
  X(aws_tls_ctx_options_override_default_trust_store_from_path) \
  X(aws_tls_ctx_options_set_minimum_tls_version) X(aws_uri_clean_up) X(aws_uri_init_parse) \
  X(aws_xml_node_as_body) X(aws_xml_node_get_name) X(aws_xml_node_traverse) X(aws_xml_parse)
// clang-format on

namespace onnxd::s3 {

ONNXD_AWS_FUNCTIONS(ONNXD_DEFERRED_FUNCTION)

}  // namespace onnxd::s3
