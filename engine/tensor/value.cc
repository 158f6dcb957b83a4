#include "engine/tensor/value.h"

#include "engine/base/memory.h"
#include "engine/base/status.h"

namespace onnxd {

absl::StatusOr<Value> Value::Sequence(DType dtype, std::vector<Tensor> items) {
  for (Tensor& item : items) {
    if (item.dtype() != dtype) {
      return Invalid("a sequence of %v cannot hold %s", dtype, item.TypeString());
    }
    if (item.owns_elements()) continue;
    ASSIGN_OR_RETURN(item, item.Copy());
  }
  ASSIGN_OR_RETURN(Reservation reservation,
                   Reservation::Make(std::ssize(items) * static_cast<int64_t>(sizeof(Tensor))));
  Value value;
  value.sequence_ = std::make_shared<Items>(
      Items{dtype, std::move(items), std::make_shared<Reservation>(std::move(reservation))});
  return value;
}

absl::StatusOr<Value> Value::Owned() const {
  if (!is_tensor()) return *this;
  return tensor_.Owned();
}

}  // namespace onnxd
