#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>

namespace onnxd {

// PEM files, which are read again when they change.
struct TlsOptions {
  // Empty turns TLS off.
  std::string certificate_file;
  std::string key_file;
  // If set, every client must show a certificate that one of these authorities signed.
  std::string client_ca_file;
};

// The settings of the gRPC, REST and metrics listeners.
struct TransportOptions {
  std::string host = "127.0.0.1";
  // Port 0 picks any free port.
  int http_port = 8000;
  int grpc_port = 8001;
  int metrics_port = 8002;
  bool allow_http = true;
  bool allow_grpc = true;
  bool allow_metrics = true;
  // For gRPC and REST. The metrics port never has TLS.
  TlsOptions tls;

  // The size limit, after decompression, of a request that is held in memory. Uploads have their
  // own limit.
  int64_t max_request_bytes = int64_t{256} << 20;
  // How long a connection may have no request, or a transfer make no progress. Zero is no limit.
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(120);
  // After this long a client is asked to reconnect. Zero is never.
  std::chrono::milliseconds max_connection_age = std::chrono::seconds(300);
  // How long gRPC calls may continue after max_connection_age. Zero is no limit.
  std::chrono::milliseconds connection_age_grace{0};
  // Integer channel arguments of gRPC, which win over the settings above.
  std::map<std::string, int> grpc_arguments;
  // Of replies: from 0, for none, to 3.
  int grpc_compression_level = 0;
  // Off, a request with typed contents gets a typed reply.
  bool raw_grpc_replies = false;
  // Network threads per listener. They read and write sockets, and run the fastest models inline.
  int threads = 2;
};

}  // namespace onnxd
