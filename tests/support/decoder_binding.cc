// A C interface to Decoder, for tests/support/decoder.py. Replies are those of engine_binding.cc.
#include <chrono>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "engine/decoder.h"

namespace onnxd {
namespace {

using Reply = std::vector<std::string>;

template <typename... Fields>
void AddRecord(Reply& reply, const Fields&... fields) {
  (reply.push_back(absl::StrCat(fields)), ...);
  reply.emplace_back("\x1e");
}

Reply* Failure(const absl::Status& status) {
  if (status.ok()) return nullptr;
  return new Reply{absl::StatusCodeToString(status.code()), std::string(status.message())};
}

Reply* Deliver(absl::StatusOr<std::unique_ptr<SequenceCache>> made, SequenceCache** cache) {
  if (made.ok()) *cache = made->release();
  return Failure(made.status());
}

struct Session {
  DecoderLoadResult loaded;
  Profile profile;
};

struct Part {
  SequenceCache* cache;
  const int32_t* tokens;
  int64_t token_count;
  float* logits;
  int64_t logit_count;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// `texts` are the three paths of DecoderFiles, and then its eight names.
Session* DecoderOpen(const char* const* texts, int64_t head_size, int64_t threads,
                     int64_t rewrites) {
  const DecoderFiles files = {
      texts[0],
      texts[1],
      texts[2],
      {texts[3], texts[4], texts[5], texts[6], texts[7], texts[8], texts[9], texts[10]},
      head_size};
  LoadOptions options = {.rewrites = rewrites != 0};
  const auto cpus = static_cast<int>(threads);
  if (threads > 1) options.threads = std::make_shared<ThreadPool>(cpus, cpus);
  return new Session{LoadDecoder(files, options)};
}

void DecoderClose(Session* session) { delete session; }

Reply* DecoderReport(const Session* session) {
  auto* reply = new Reply;
  const auto& [decoder, report] = session->loaded;
  const DecoderInfo info = decoder != nullptr ? decoder->info() : DecoderInfo();
  AddRecord(*reply, VerdictName(report.verdict()), static_cast<int>(info.source),
            info.vocabulary_size, info.max_length, info.weight_bytes, info.cache_bytes_per_token,
            info.flops_per_token, info.obstacle);
  for (const Finding& finding : report.findings) {
    AddRecord(*reply, SeverityName(finding.severity), finding.code, finding.path,
              finding.ToString());
  }
  return reply;
}

// `dtype` is 0 for no source. This and the calls below return null on success.
Reply* DecoderStart(const Session* session, int64_t dtype, int64_t rank, const int64_t* shape,
                    const void* data, SequenceCache** cache) {
  const Tensor source =
      dtype == 0 ? Tensor() : Tensor::Borrow(static_cast<DType>(dtype), Dims(shape, rank), data);
  return Deliver(session->loaded.decoder->Start(source, {}), cache);
}

// `seconds` is 0 for no deadline.
Reply* DecoderStep(Session* session, const Part* parts, int64_t count, double seconds,
                   int64_t profiles) {
  std::vector<SequenceStep> sequences;
  for (const Part& part : std::span(parts, count)) {
    sequences.push_back({part.cache, std::span(part.tokens, part.token_count),
                         std::span(part.logits, part.logit_count)});
  }
  session->profile.clear();
  RunOptions options = {.profile = profiles != 0 ? &session->profile : nullptr};
  if (seconds > 0) {
    options.control.deadline =
        RunControl::Clock::now() + std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
  }
  return Failure(session->loaded.decoder->Step(sequences, options));
}

Reply* DecoderProfile(const Session* session) {
  auto* reply = new Reply;
  for (const StepProfile& step : session->profile) {
    AddRecord(*reply, step.op_type, step.place, step.output, step.seconds, step.flops);
  }
  return reply;
}

void CacheClose(SequenceCache* cache) { delete cache; }
int64_t CacheLength(const SequenceCache* cache) { return cache->length(); }
int64_t CacheBytes(const SequenceCache* cache) { return cache->bytes(); }
Reply* CacheReserve(SequenceCache* cache, int64_t length) {
  return Failure(cache->Reserve(length));
}
void CacheTruncate(SequenceCache* cache, int64_t length) { cache->Truncate(length); }
Reply* CacheFork(const SequenceCache* cache, int64_t length, SequenceCache** fork) {
  return Deliver(cache->Fork(length), fork);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace onnxd
