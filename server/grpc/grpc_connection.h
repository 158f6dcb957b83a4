// A socket of net::Listener, handed to the gRPC library as an endpoint. The server does the I/O
// itself so that it can count what the library buffers, and throttle it with FlowThrottle.
#pragma once

#include <grpc/event_engine/event_engine.h>

#include <functional>
#include <memory>
#include <span>

#include "server/grpc/flow_throttle.h"
#include "server/net/listener.h"

namespace onnxd {

using GrpcEndpoint = grpc_event_engine::experimental::EventEngine::Endpoint;

// `accept` gives the endpoint to the library, once TLS is set up.
std::shared_ptr<net::Connection> NewGrpcConnection(
    std::unique_ptr<net::Socket> socket, std::shared_ptr<FlowControl> flow,
    std::function<void(std::unique_ptr<GrpcEndpoint>)> accept);

// While this is true, reading pauses on connections that buffer more than 64 KiB.
bool ReceiveBuffersAreFull(const FlowControl& flow);

// Makes the connection that holds the most ungated bytes release them. `connections` are all from
// NewGrpcConnection.
void ShedLargestBuffer(std::span<const std::shared_ptr<net::Connection>> connections);

}  // namespace onnxd
