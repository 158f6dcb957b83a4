// The first five inputs of com.microsoft's GroupQueryAttention and SparseAttention: a query, a key
// and a value, which may be packed into the query and may be rotated, and the past keys and values.
#pragma once

#include <cstdint>

#include "engine/graph/node_reader.h"
#include "engine/ops/attention/multi_head.h"
#include "engine/ops/attention/sequences.h"

namespace onnxd {

class GroupedQkv {
 public:
  enum Input : uint8_t { kQuery, kKey, kValue, kPastKey, kPastValue };

  // `cosines` is the index of the cos_cache input. sin_cache is the next input.
  GroupedQkv(NodeReader& node, int cosines);

  // Checks everything except the past's element type. Each element of the past holds
  // `numbers_per_element` numbers.
  absl::StatusOr<MultiHead> Measure(const NodeInfo& node, int64_t numbers_per_element = 1) const;

  struct Operands {
    Operand query;
    Operand key;
    Operand value;
  };
  static Operands Read(const MultiHead& heads, const RunContext& run);

  // Replaces the query and the key by rotated ones, if the node has do_rotary.
  absl::Status Rotate(Operands& operands, const Sequences& sequences, const RunContext& run) const;

 private:
  absl::Status CheckTables(const NodeInfo& node, int64_t head_size) const;

  int64_t query_heads_;
  int64_t key_heads_;
  bool rotates_;
  bool interleaved_;
  int cosines_;
};

}  // namespace onnxd
