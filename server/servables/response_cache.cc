#include "server/servables/response_cache.h"

#include <algorithm>
#include <tuple>

#include "absl/hash/hash.h"

namespace onnxd {

struct ResponseCache::Entry {
  Key key;
  InferResult result;
  // Of all of it. The tensors count themselves against the budget, and `memory` counts the rest.
  int64_t bytes = 0;
  Reservation memory;
};

namespace {

size_t HashOfTensor(const Tensor& tensor) {
  const auto shape = absl::MakeConstSpan(tensor.shape());
  if (tensor.dtype() == DType::kString) {
    return absl::HashOf(shape, absl::MakeConstSpan(tensor.data<std::string>(), tensor.size()));
  }
  return absl::HashOf(shape, tensor.dtype(),
                      std::string_view(tensor.data<char>(), tensor.byte_size()));
}

// Enough of the options that requests which differ in them seldom replace each other.
size_t HashOfOptions(const TaskOptions& task) {
  const GenerationOptions& generation = task.generation;
  return absl::HashOf(task.truncate, task.truncate_by_default, task.normalize,
                      task.normalize_by_default, task.dimensions, task.prompt_name,
                      task.score_function, task.aggregation, task.threshold, generation.max_tokens,
                      generation.stop, generation.language);
}

bool Equal(const ResponseCache::Key& a, const ResponseCache::Key& b) {
  const auto same_input = [](const NamedValue& x, const NamedValue& y) {
    return x.name == y.name && Identical(x.value.tensor(), y.value.tensor());
  };
  const auto fields = [](const RequestedOutput& output) {
    return std::tie(output.name, output.classification, output.in_graph_shape);
  };
  return a.models == b.models && a.task == b.task && a.in_graph_shapes == b.in_graph_shapes &&
         std::ranges::equal(a.outputs, b.outputs, {}, fields, fields) &&
         std::ranges::equal(a.inputs, b.inputs, same_input);
}

// An estimate of what an entry takes beside its tensors' elements.
int64_t BookkeepingBytes(const ResponseCache::Key& key, const InferResult& result) {
  constexpr int64_t kEntryBytes = 1024;
  constexpr int64_t kItemBytes = 256;
  int64_t bytes = kEntryBytes;
  const auto add = [&](std::string_view text) { bytes += kItemBytes + std::ssize(text); };
  for (const NamedValue& input : key.inputs) add(input.name);
  for (const RequestedOutput& output : key.outputs) add(output.name);
  for (const InferOutput& output : result.outputs) add(output.name);
  const TaskOptions& task = key.task;
  for (const std::string& stop : task.generation.stop) add(stop);
  if (task.ignore_labels) std::ranges::for_each(*task.ignore_labels, add);
  return bytes + (task.prompt_name ? std::ssize(*task.prompt_name) : 0) +
         std::ssize(task.malformed.message()) + std::ssize(task.generation.language) +
         std::ssize(task.generation.prompt);
}

}  // namespace

ResponseCache::ResponseCache(int64_t capacity_bytes)
    : capacity_bytes_(capacity_bytes),
      reclaimable_(
          Reclaimable::Cost::kLow, [this] { return bytes(); },
          [this](int64_t wanted) {
            const absl::MutexLock lock(mutex_);
            ShrinkTo(bytes_ - wanted);
          }) {}

ResponseCache::Key ResponseCache::KeyOf(const InferRequest& request, std::vector<uint64_t> models) {
  Key key{std::move(models), request.inputs, request.outputs, request.task,
          request.in_graph_shapes};
  std::ranges::sort(key.inputs, {}, &NamedValue::name);
  key.hash = absl::HashOf(key.models, HashOfOptions(key.task));
  for (const NamedValue& input : key.inputs) {
    key.hash = absl::HashOf(key.hash, input.name, HashOfTensor(input.value.tensor()));
  }
  for (const RequestedOutput& output : key.outputs) {
    key.hash = absl::HashOf(key.hash, output.name, output.classification);
  }
  return key;
}

std::optional<InferResult> ResponseCache::Find(const Key& key) {
  std::shared_ptr<const Entry> entry;
  {
    const absl::MutexLock lock(mutex_);
    const auto found = by_hash_.find(key.hash);
    if (found == by_hash_.end()) return std::nullopt;
    entries_.splice(entries_.end(), entries_, found->second);
    entry = *found->second;
  }
  if (!Equal(entry->key, key)) return std::nullopt;
  return entry->result;
}

void ResponseCache::Insert(Key key, const InferResult& result) {
  const int64_t bookkeeping = BookkeepingBytes(key, result);
  // As in Triton's statistics, a hit computes no rows.
  const auto entry = std::make_shared<Entry>(
      std::move(key),
      InferResult{
          .outputs = result.outputs, .usage = result.usage, .batch_size = 0, .from_cache = true},
      bookkeeping);
  std::vector<Tensor*> tensors;
  for (NamedValue& input : entry->key.inputs) tensors.push_back(&input.value.tensor());
  for (InferOutput& output : entry->result.outputs) tensors.push_back(&output.tensor);
  for (const Tensor* tensor : tensors)
    entry->bytes += tensor->byte_size() + tensor->CharacterBytes();
  if (entry->bytes > capacity_bytes_) return;
  // An input is borrowed, and an output may be a view that keeps a whole batch alive.
  for (Tensor* tensor : tensors) {
    *tensor = tensor->Copy().value_or(Tensor());
    if (!*tensor) return;
  }
  entry->memory = Reservation::Make(bookkeeping).value_or(Reservation());
  if (entry->memory.bytes() == 0) return;

  const absl::MutexLock lock(mutex_);
  if (const auto old = by_hash_.find(entry->key.hash); old != by_hash_.end()) Erase(old->second);
  ShrinkTo(capacity_bytes_ - entry->bytes);
  bytes_ += entry->bytes;
  by_hash_[entry->key.hash] = entries_.insert(entries_.end(), entry);
}

void ResponseCache::Drop(uint64_t model) {
  const absl::MutexLock lock(mutex_);
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = (*entry)->key.models.front() == model ? Erase(entry) : std::next(entry);
  }
}

void ResponseCache::ShrinkTo(int64_t bytes) {
  while (bytes_ > bytes && !entries_.empty()) Erase(entries_.begin());
}

ResponseCache::Entries::iterator ResponseCache::Erase(Entries::iterator entry) {
  bytes_ -= (*entry)->bytes;
  by_hash_.erase((*entry)->key.hash);
  return entries_.erase(entry);
}

}  // namespace onnxd
