#pragma once

#include <atomic>
#include <memory>

#include "server/api/transfer_gate.h"
#include "server/api/transport_options.h"
#include "server/api/worker_pool.h"
#include "server/http/transport/message.h"
#include "server/net/listener.h"

namespace onnxd {

// What the connections of one HTTP server share. It must outlive them.
struct HttpContext {
  TransportOptions options;
  HttpHandler handler;
  TransferGate& gate;
  // Threads that decompress body chunks or write them to disk.
  WorkerPool body_threads;
  std::atomic<bool> stopping = false;
};

// Reads a request, waits for its answer, sends that, and starts again. An idle connection costs one
// small buffer and no thread.
std::shared_ptr<net::Connection> NewHttpConnection(std::unique_ptr<net::Socket> socket,
                                                   HttpContext& context);

}  // namespace onnxd
