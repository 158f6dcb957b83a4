// Reads raw bytes as CSV, for each way in which a model's inputs can match the columns.
#include <array>
#include <string>
#include <vector>

#include "engine/base/memory.h"
#include "engine/base/text.h"
#include "server/processors/records/csv_table.h"
#include "tests/fuzz/fuzzer.h"

namespace onnxd::fuzz {
namespace {

std::vector<TableSchema> Schemas() {
  using enum DType;
  static const std::array<std::string, 2> columns = {"a", "b"};
  return {
      {.inputs = {{"x", kFloat32, Shape{2}}}, .columns = columns},
      {.inputs = {{"x", kFloat16, Shape{2}}}},
      {.inputs = {{"x", kFloat64, Shape{kUnknown, 2}}}},
      {.inputs = {{"x", kUint64, std::nullopt}}},
      {.inputs = {{"a", kString, Shape{}}}},
      {.inputs = {{"a", kInt8, Shape{1}}, {"b", kString, Shape{}}, {"c", kBool, Shape{kUnknown}}},
       .optional_inputs = {"d"}},
      {.inputs = {{"a", kInt64, Shape{2}}, {"b", kString, Shape{1}}}},
  };
}

bool SameTable(const Table& a, const Table& b) {
  return std::ranges::equal(a.tensors, b.tensors, Identical);
}

void Read(std::string_view bytes, const TableSchema& schema) {
  const absl::StatusOr<Table> table = ReadCsvTable(bytes, schema, {});
  if (!table.ok()) {
    RequireNotInternal(table.status());
    const std::string_view message = table.status().message();
    return Require(Printable(message) == message, "an error is printable");
  }
  Require(table->rows > 0 && table->tensors.size() == schema.inputs.size(), "each input is filled");
  for (size_t i = 0; i < schema.inputs.size(); ++i) {
    const Tensor& tensor = table->tensors[i];
    Require(tensor.dtype() == schema.inputs[i].dtype && tensor.dim(0) == table->rows,
            "a tensor has its input's type, and every row");
    Require(!SurelyDiffer(tensor.size() / table->rows, schema.inputs[i].width()),
            "a row has its input's width");
  }
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return;
  const absl::StatusOr<Table> again = ReadCsvTable(std::string(bytes) + "\r\n\r\n", schema, {});
  Require(again.ok() ? SameTable(*table, *again) : absl::IsResourceExhausted(again.status()),
          "blank last lines change nothing");
}

}  // namespace
}  // namespace onnxd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace onnxd;
  SetMemoryBudget(fuzz::kMemoryBudget);
  const int64_t in_use = MemoryInUse();
  for (const TableSchema& schema : fuzz::Schemas()) fuzz::Read(fuzz::AsText(data, size), schema);
  fuzz::Require(MemoryInUse() == in_use, "all memory is given back");
  return 0;
}
