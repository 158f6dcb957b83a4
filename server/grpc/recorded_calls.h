// Gives each gRPC call a CallRecord, through an interceptor, so that no handler has to end it.
#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace onnxd {

class CallObserver;
class CallRecord;

// Thread-safe.
class RecordedCalls {
 public:
  // Both must outlive the server that `builder` makes.
  void Install(CallObserver& observer, grpc::ServerBuilder& builder);

  // Null unless Install was called.
  std::shared_ptr<CallRecord> Find(const grpc::ServerContextBase& context) const;

 private:
  class Factory;
  class Interceptor;

  bool installed_ = false;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<const grpc::ServerContextBase*, std::shared_ptr<CallRecord>> records_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace onnxd
