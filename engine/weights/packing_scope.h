// State shared by all weight packing during one model load: its threads, and a cache of the weights
// already packed. Packers also run outside a load, on weights that a run computes. They then pack
// on the calling thread, without caching.
#pragma once

#include <any>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <typeindex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/base/parallel.h"
#include "engine/base/precision.h"
#include "engine/tensor/tensor.h"

namespace onnxd {

// An RAII scope that applies to every packer called on this thread during its lifetime.
class PackingScope {
 public:
  // `threads` must outlive it.
  explicit PackingScope(Parallel& threads, Precision precision = Precision::kFloat32);
  PackingScope(const PackingScope&) = delete;
  PackingScope& operator=(const PackingScope&) = delete;
  ~PackingScope();

  static bool IsActive();
  // The threads to pack on. Outside a scope, only the calling one.
  static Parallel& Threads();
  // The precision that the load asks for. Outside a scope, float32.
  static Precision WantedPrecision();
  // Returns an error if the load has been cancelled. The packing threads may then have left their
  // work half done.
  static absl::Status CheckInterrupt();

  // Lets PackOnce recognize the constant by its address, for as long as `constant` or a copy made
  // from now on lives. The scope does not keep it alive. Returns true if that address was already
  // tracked.
  bool Track(Tensor& constant);

  // Returns the result of `pack` for the weights at `source`. If they lie in a tracked constant,
  // `pack` is called only once for each T and `layout`, which must list everything else that its
  // result depends on.
  template <typename T>
  static absl::StatusOr<T> PackOnce(const void* source, std::vector<int64_t> layout,
                                    absl::FunctionRef<absl::StatusOr<T>()> pack) {
    std::any* const known = Find({source, typeid(T), std::move(layout)});
    if (known != nullptr && known->has_value()) return std::any_cast<T>(*known);
    absl::StatusOr<T> packed = pack();
    if (known != nullptr && packed.ok()) *known = *packed;
    return packed;
  }

 private:
  using Key = std::tuple<const void*, std::type_index, std::vector<int64_t>>;

  struct Source {
    // Once this has expired, other weights may have the same address.
    std::weak_ptr<const Tensor> tensor;
    std::map<Key, std::any> packed;
  };

  // The cache slot for `key`. Null if its source is not tracked.
  static std::any* Find(Key key);

  Parallel& threads_;
  Precision precision_;
  PackingScope* outer_;
  // Keyed by the address of the constant's first element.
  std::map<const void*, Source> sources_;
};

}  // namespace onnxd
