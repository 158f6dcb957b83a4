#include "engine/generation/decoder_base.h"

#include "absl/container/flat_hash_set.h"
#include "engine/base/guarded.h"

namespace onnxd {
namespace {

absl::Status CheckSource(const Tensor& source, const ValueInfo& declared, bool takes_ids) {
  ValueInfo expected = takes_ids ? ValueInfo::Of(DType::kInt64, Shape{1, kUnknown})
                                 : ValueInfo::Of(DType::kFloat32, declared.shape);
  expected.shape[0] = 1;
  if (source.dtype() != expected.dtype || source.size() == 0 ||
      ShapesContradict(ValueInfo::Holding(source), expected)) {
    return Invalid("the encoder's input must be %s and not empty, but is %s", expected.ToString(),
                   source ? source.TypeString() : "missing");
  }
  for (int64_t i = 0; takes_ids && i < source.size(); ++i) {
    // The graph refuses other ids that are too large, but would count a negative one from the end.
    if (const int64_t id = source.IntAt(i); id < 0 || id > INT32_MAX) {
      return Invalid("the encoder's token %d is outside the vocabulary", id);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunWithThreads(ThreadPool* pool, const RunControl& control, int threads,
                            absl::FunctionRef<absl::Status(const RunEnvironment&)> work) {
  return Guarded([&] {
    absl::Status status;
    const auto run = [&](Parallel& parallel) { status = work({parallel, control}); };
    if (pool != nullptr) {
      pool->Execute(control, threads, run);
    } else {
      Serial serial([&control] { return control.Interrupted(); });
      run(serial);
    }
    return status;
  });
}

absl::Status CheckForkLength(int64_t wanted, int64_t length) {
  if (wanted >= 0 && wanted <= length) return absl::OkStatus();
  return Invalid("a cache of %d tokens cannot be forked at %d", length, wanted);
}

absl::StatusOr<std::unique_ptr<SequenceCache>> DecoderBase::Start(const Tensor& source,
                                                                  const RunOptions& options) const {
  std::unique_ptr<SequenceCache> cache;
  const auto start = [&](const RunEnvironment& environment) -> absl::Status {
    Tensor encoded;
    if (parts_.encoder != nullptr) {
      ASSIGN_OR_RETURN(encoded, Encode(source, environment, options.profile));
    }
    ASSIGN_OR_RETURN(cache, NewCache(encoded, environment, options.profile));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(RunWithThreads(parts_.threads.get(), options.control, options.threads, start));
  return cache;
}

absl::StatusOr<Tensor> DecoderBase::Encode(const Tensor& source, const RunEnvironment& environment,
                                           Profile* profile) const {
  const DecoderGraph& encoder = parts_.encoder->source();
  const size_t main =
      std::ranges::find(encoder.ports, false, &Port::is_positional) - encoder.ports.begin();
  RETURN_IF_ERROR(
      CheckSource(source, encoder.input_info(main), info().source == DecoderInfo::Source::kTokens));
  std::vector<Value> inputs(encoder.ports.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSIGN_OR_RETURN(inputs[i], i == main ? encoder.ConvertedInput(i, source)
                                          : encoder.PositionalInput(i, {.source = source.dim(-1)}));
    RETURN_IF_ERROR(encoder.CheckInput(i, inputs[i].tensor()));
  }
  const absl::StatusOr<std::vector<Value>> outputs =
      parts_.encoder->Run(inputs, environment, profile);
  RETURN_IF_ERROR(At("the encoder", outputs.status()));
  const Tensor& encoded = outputs->front().tensor();
  if (encoded.rank() != 3 || encoded.dim(0) != 1 || encoded.size() == 0) {
    return Invalid("the encoder must return [1,length,width], but returns %s",
                   encoded.TypeString());
  }
  if (parts_.fixed_source_length > 0 && encoded.dim(1) != parts_.fixed_source_length) {
    return Invalid("the encoder must return %d positions, but returns %s",
                   parts_.fixed_source_length, encoded.TypeString());
  }
  return encoded;
}

absl::Status DecoderBase::Check(const SequenceStep& sequence) const {
  if (sequence.cache == nullptr || !Owns(*sequence.cache)) {
    return Invalid("a sequence must have a cache of this decoder");
  }
  if (sequence.tokens.empty()) return Invalid("a step must add at least one token");
  const int64_t vocabulary = info().vocabulary_size;
  for (const int32_t token : sequence.tokens) {
    if (token < 0 || token >= vocabulary) {
      return Invalid("token %d is outside the vocabulary of %d", token, vocabulary);
    }
  }
  if (!sequence.logits.empty() && std::ssize(sequence.logits) != vocabulary) {
    return Invalid("there are %d logits, but room for %d", vocabulary, sequence.logits.size());
  }
  const int64_t length = sequence.cache->length() + std::ssize(sequence.tokens);
  if (info().max_length > 0 && length > info().max_length) {
    return Invalid("the sequence would have %d tokens, but the model has positions for %d", length,
                   info().max_length);
  }
  return absl::OkStatus();
}

absl::Status DecoderBase::Step(std::span<const SequenceStep> sequences,
                               const RunOptions& options) const {
  const auto step = [&](const RunEnvironment& environment) -> absl::Status {
    absl::flat_hash_set<const SequenceCache*> caches;
    for (const SequenceStep& sequence : sequences) {
      RETURN_IF_ERROR(Check(sequence));
      if (!caches.insert(sequence.cache).second) return Invalid("two sequences have one cache");
    }
    return sequences.empty() ? absl::OkStatus() : Advance(sequences, environment, options.profile);
  };
  return RunWithThreads(parts_.threads.get(), options.control, options.threads, step);
}

}  // namespace onnxd
