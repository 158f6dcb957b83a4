// Unicode's four normal forms, with origins.
#pragma once

#include "server/processors/text/base/aligned_text.h"

namespace onnxd::tokenizing {

struct NormalForm {
  // The K in NFKC and NFKD.
  bool compatibility = false;
  // The C in NFC and NFKC.
  bool compose = false;

  // Returns `in`, or a view of `out`.
  AlignedView operator()(AlignedView in, AlignedText& out) const;
};

}  // namespace onnxd::tokenizing
