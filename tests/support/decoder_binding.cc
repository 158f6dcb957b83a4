// Decoder, for tests/support/decoder.py.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/decoder.h"
#include "python/binding/calls.h"
#include "python/binding/session.h"
#include "python/binding/values.h"
#include "tests/support/testing_module.h"

namespace onnxd::python {
namespace {

struct HeldCache {
  // Declared first, since the cache must not outlive it.
  std::shared_ptr<const Decoder> decoder;
  std::unique_ptr<SequenceCache> cache;
};

// A cache, its next tokens, and where the logits go.
using Part = std::tuple<HeldCache*, std::vector<int32_t>, nb::ndarray<float, nb::c_contig>>;

DecoderLoadResult OpenDecoder(const std::string& decoder, const std::string& with_past,
                              const std::string& encoder, const nb::dict& names, int64_t head_size,
                              int threads, bool rewrites) {
  const auto name = [&names](const char* key) { return Utf8(names.get(key, nb::str(""))); };
  const DecoderFiles files = {
      decoder,
      with_past,
      encoder,
      {name("input_ids"), name("attention_mask"), name("position_ids"), name("logits"),
       name("past_key"), name("past_value"), name("present_key"), name("present_value")},
      head_size};
  return LoadDecoder(files, {.threads = PoolOf(threads), .rewrites = rewrites});
}

nb::tuple DecoderReport(const DecoderLoadResult& loaded) {
  return nb::make_tuple(Text(VerdictName(loaded.report.verdict())),
                        FindingsToPython(loaded.report));
}

nb::tuple Info(const DecoderLoadResult& loaded) {
  const DecoderInfo& info = loaded.decoder->info();
  return nb::make_tuple(static_cast<int>(info.source), info.vocabulary_size, info.max_length,
                        info.weight_bytes, info.cache_bytes_per_token, info.flops_per_token,
                        Text(info.obstacle));
}

HeldCache Start(const DecoderLoadResult& loaded, nb::handle source) {
  const std::optional<HeldValue> held = ReadPlain(source);
  if (!held) throw nb::type_error("not a plain array");
  return {loaded.decoder, ValueOrRaise(loaded.decoder->Start(held->value.tensor(), {}))};
}

// Returns the profile's steps.
nb::list Step(const DecoderLoadResult& loaded, const std::vector<Part>& parts, bool profiles,
              CallControl* control) {
  std::vector<SequenceStep> sequences;
  sequences.reserve(parts.size());
  for (const auto& [held, tokens, logits] : parts) {
    sequences.push_back({held->cache.get(), tokens, std::span(logits.data(), logits.size())});
  }
  Profile profile;
  absl::Status status;
  CallEngine(control, [&](const RunControl& run) {
    status =
        loaded.decoder->Step(sequences, {.control = run, .profile = profiles ? &profile : nullptr});
  });
  RaiseIfError(status);
  return ProfileToPython(profile);
}

}  // namespace

void BindDecoder(nb::module_& testing) {
  nb::class_<HeldCache>(testing, "Cache")
      .def("length", [](const HeldCache& held) { return held.cache->length(); })
      .def("bytes", [](const HeldCache& held) { return held.cache->bytes(); })
      .def("reserve",
           [](HeldCache& held, int64_t length) { RaiseIfError(held.cache->Reserve(length)); })
      .def("truncate", [](HeldCache& held, int64_t length) { held.cache->Truncate(length); })
      .def("fork", [](const HeldCache& held, int64_t length) {
        return HeldCache{held.decoder, ValueOrRaise(held.cache->Fork(length))};
      });
  nb::class_<DecoderLoadResult>(testing, "Decoder")
      .def_static("load", OpenDecoder)
      .def("report", DecoderReport)
      .def("info", Info)
      .def("start", Start, nb::arg().none())
      .def("step", Step);
}

}  // namespace onnxd::python
