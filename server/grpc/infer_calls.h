// The two inference RPCs, from the request's bytes until the reply has been sent.
#pragma once

#include <memory>

#include "server/grpc/router.h"

namespace onnxd {

// ModelInfer.
grpc::ServerUnaryReactor* StartInferCall(Api& api, RpcCall& call, grpc::ByteBuffer& request,
                                         grpc::ByteBuffer& response);

// ModelStreamInfer. Requests run concurrently, and are answered in the order of arrival.
std::shared_ptr<Stream> NewInferStream(Api& api, const RpcCall& call);

}  // namespace onnxd
