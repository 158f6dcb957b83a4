#include "engine/generation/signature.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "engine/base/text.h"
#include "engine/generation/graph_tools.h"

namespace onnxd {
namespace {

constexpr std::string_view kBranchInput = "use_cache_branch";
constexpr DTypeSet kIdTypes = {DType::kInt32, DType::kInt64};

bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// The number that `name` has in place of the %d of `pattern`.
std::optional<std::string_view> LayerIn(std::string_view name, std::string_view pattern) {
  const size_t at = pattern.find("%d");
  if (at == std::string_view::npos || name.size() + 2 <= pattern.size() ||
      !name.starts_with(pattern.substr(0, at)) || !name.ends_with(pattern.substr(at + 2))) {
    return std::nullopt;
  }
  const std::string_view layer = name.substr(at, name.size() + 2 - pattern.size());
  return std::ranges::all_of(layer, absl::ascii_isdigit) ? std::optional(layer) : std::nullopt;
}

// The names that the present output of a past input may have. Empty for any other input.
std::vector<std::string> PresentNames(std::string_view past, const DecoderFiles::Names& names) {
  for (const auto& [from, to] : {std::tie(names.past_key, names.present_key),
                                 std::tie(names.past_value, names.present_value)}) {
    const std::optional<std::string_view> layer = LayerIn(past, from);
    if (layer && !to.empty()) return {absl::StrReplaceAll(to, {{"%d", *layer}})};
  }
  std::vector<std::string> candidates;
  for (const std::string_view prefix : {"past_key_values", "past"}) {
    if (!past.starts_with(prefix)) continue;
    candidates.push_back(absl::StrCat("present", past.substr(prefix.size())));
  }
  return candidates;
}

// The axis of a past input's tokens: the one that is named like a length, or else the dynamic one
// after the batch.
std::optional<int> TokenAxis(const ValueSpec& spec) {
  std::vector<int> dynamic;
  for (int axis = 0; axis < std::ssize(spec.shape); ++axis) {
    if (IsKnown(spec.shape[axis])) continue;
    const std::string name = absl::AsciiStrToLower(spec.dim_names[axis]);
    if (absl::StrContains(name, "seq") || absl::StrContains(name, "len")) return axis;
    dynamic.push_back(axis);
  }
  if (dynamic.size() > 1) return dynamic[1];
  return !dynamic.empty() && dynamic[0] > 0 ? std::optional(dynamic[0]) : std::nullopt;
}

const ValueSpec& SpecOf(const GraphFile& file, size_t input) {
  return file.model.report.summary.inputs[file.model.feeds[input].spec];
}

std::optional<size_t> FindOutput(const GraphFile& file, std::span<const std::string> names) {
  const std::vector<ValueSpec>& outputs = file.model.report.summary.outputs;
  const auto found = std::ranges::find_first_of(outputs, names, {}, &ValueSpec::name);
  return found == outputs.end() ? std::nullopt : std::optional<size_t>(found - outputs.begin());
}

class SignatureReader {
 public:
  SignatureReader(GraphFiles files, const DecoderFiles& settings, const RunControl& control,
                  FindingLog& log)
      : files_(std::move(files)), settings_(settings), control_(control), log_(log) {}

  DecoderGraphs Read() {
    const GraphFile& decoder = files_.decoder;
    const GraphFile& cached = files_.with_past ? *files_.with_past : decoder;
    const std::vector<ValueSpec>& specs = decoder.model.report.summary.inputs;
    const bool is_merged = std::ranges::count(specs, kBranchInput, &ValueSpec::name) > 0;
    ListEntries(cached);
    if (files_.encoder) graphs_.encoder = ReadEncoder(*files_.encoder);
    if (is_merged || files_.with_past) {
      graphs_.first = ReadDecoder(decoder, /*is_first=*/true);
      graphs_.next_takes_chunks = false;
    }
    graphs_.next = ReadDecoder(cached, /*is_first=*/false);
    if (!log_.refused()) CompleteShapes(cached);
    return std::move(graphs_);
  }

 private:
  void Refuse(const GraphFile& file, std::string_view part, std::string_view message,
              std::string_view advice = "") {
    const std::string text = absl::StrCat(file.label, file.label.empty() ? "" : ", ", part);
    log_.Error(kUnsupportedDecoder, {text, text}, message, advice);
  }
  void Refuse(const GraphFile& file, const ValueSpec& input, std::string_view message) {
    Refuse(file, absl::StrCat("input ", Quoted(input.name)), message);
  }

  void ListEntries(const GraphFile& file) {
    for (size_t i = 0; i < file.model.feeds.size(); ++i) {
      const ValueSpec& spec = SpecOf(file, i);
      if (PresentNames(spec.name, settings_.names).empty()) continue;
      const std::optional<int> axis = TokenAxis(spec);
      CacheEntry entry = {.name = spec.name,
                          .dtype = spec.dtype,
                          .shape = spec.shape,
                          .axis = axis.value_or(0),
                          .grows = !absl::StrContains(spec.name, ".encoder.")};
      if (!entry.grows && spec.shape.size() == 4 && IsKnown(spec.shape[2])) {
        entry.axis = 2;
        graphs_.fixed_source_length = spec.shape[2];
      } else if (!axis || spec.kind != ValueKind::kTensor || spec.dtype == DType::kString) {
        Refuse(file, spec,
               absl::StrCat("a past must be a tensor of numbers with a dynamic axis for its "
                            "tokens, but it is ",
                            spec.TypeString()));
      }
      if (!entry.grows && !files_.encoder) Refuse(file, spec, kNeedsEncoder);
      entry_of_[spec.name] = static_cast<int>(graphs_.entries.size());
      graphs_.entries.push_back(std::move(entry));
    }
    if (std::ranges::none_of(graphs_.entries, &CacheEntry::grows)) {
      Refuse(file, "graph", "it has no inputs for past keys and values",
             "Export the model with its past, as Optimum's tasks that end in -with-past do");
    }
  }

  std::optional<PortRole> DecoderRole(std::string_view name) const {
    const DecoderFiles::Names& names = settings_.names;
    if (entry_of_.contains(name)) return PortRole::kPast;
    if (IsOneOf(name, {names.input_ids, "input_ids", "decoder_input_ids"}))
      return PortRole::kTokens;
    if (IsOneOf(name, {names.attention_mask, "attention_mask", "decoder_attention_mask"})) {
      return PortRole::kMask;
    }
    if (IsOneOf(name, {names.position_ids, "position_ids", "cache_position"})) {
      return PortRole::kPositions;
    }
    if (name == "encoder_hidden_states") return PortRole::kSource;
    if (name == "encoder_attention_mask") return PortRole::kSourceMask;
    return std::nullopt;
  }

  // For ids, masks and positions. `may_be_fixed` allows a fixed number of tokens.
  void CheckRow(const GraphFile& file, const ValueSpec& spec, PortRole role, bool may_be_fixed) {
    const bool is_mask = role == PortRole::kMask || role == PortRole::kSourceMask;
    const bool is_number =
        IsInteger(spec.dtype) || IsFloat(spec.dtype) || spec.dtype == DType::kBool;
    if (spec.kind != ValueKind::kTensor || !(is_mask ? is_number : kIdTypes.contains(spec.dtype))) {
      Refuse(file, spec,
             absl::StrCat("it must hold ", is_mask ? "numbers" : kIdTypes.ToString(), ", but is ",
                          spec.TypeString()));
    }
    if (!spec.has_rank) return;
    const Shape& shape = spec.shape;
    const bool fits = role == PortRole::kPositions ? !shape.empty() : shape.size() == 2;
    if (!fits || (shape.size() > 1 && SurelyDiffer(shape[shape.size() - 2], 1)) ||
        (IsKnown(shape.back()) && !may_be_fixed)) {
      Refuse(
          file, spec,
          absl::StrCat("it must take one sequence of any length, as [batch,tokens] does, but is ",
                       spec.TypeString()));
    }
  }

  // Returns the value of an input that is the same in all runs of a graph, or a null tensor.
  static Tensor FixedValue(const ValueSpec& spec, bool is_first) {
    const Shape shape(spec.shape.size(), 1);
    if (spec.name == kBranchInput && spec.dtype == DType::kBool) {
      const bool uses_cache = !is_first;
      return Tensor::Of<bool>(shape, {&uses_cache, 1}).value_or(Tensor());
    }
    if (IsOneOf(spec.name, {"num_logits_to_keep", "logits_to_keep"}) &&
        spec.dtype == DType::kInt64) {
      return Tensor::Of<int64_t>(shape, Shape{1}).value_or(Tensor());
    }
    return {};
  }

  DecoderGraph ReadDecoder(const GraphFile& file, bool is_first) {
    DecoderGraph result = {.graph = file.model.graph};
    Graph& graph = result.graph;
    graph.inputs.clear();
    for (size_t i = 0; i < file.model.feeds.size(); ++i) {
      const ValueSpec& spec = SpecOf(file, i);
      const ValueId id = file.model.graph.inputs[i];
      if (const Tensor fixed = FixedValue(spec, is_first)) {
        graph.values[id] = ValueInfo::Holding(fixed);
      } else if (const std::optional<PortRole> role = DecoderRole(spec.name)) {
        CheckDecoderInput(file, spec, *role, is_first);
        graph.inputs.push_back(id);
        result.ports.push_back({*role, *role == PortRole::kPast ? entry_of_[spec.name] : -1});
      } else {
        Refuse(file, spec, "onnxd does not know what a decoder takes there");
      }
    }
    if (std::ranges::count(result.ports, PortRole::kTokens, &Port::role) != 1) {
      Refuse(file, "graph", "it must have one input for the tokens, named \"input_ids\"");
    }
    ReadOutputs(file, is_first, result);
    if (log_.refused()) return result;
    if (const absl::Status status = Specialize(graph, control_); !status.ok()) {
      log_.Fail(kUnsupportedDecoder, {file.label.empty() ? "graph" : file.label, ""}, status);
    }
    result.RemoveUnusedInputs();
    if (is_first && std::ranges::any_of(result.ports, [&](const Port& port) {
          return port.role == PortRole::kPast && !graphs_.entries[port.entry].grows;
        })) {
      Refuse(file, "graph", "its first step reads the encoder's keys, which it should compute");
    }
    return result;
  }

  void CheckDecoderInput(const GraphFile& file, const ValueSpec& spec, PortRole role,
                         bool is_first) {
    if ((role == PortRole::kSource || role == PortRole::kSourceMask) && !files_.encoder) {
      Refuse(file, spec, kNeedsEncoder);
    }
    if (role == PortRole::kPast) return;
    if (role == PortRole::kSource) {
      if (spec.shape.size() == 3 && IsKnown(spec.shape[1])) {
        graphs_.fixed_source_length = spec.shape[1];
      }
      return;
    }
    const bool takes_one = role != PortRole::kMask && role != PortRole::kSourceMask &&
                           !spec.shape.empty() && spec.shape.back() == 1 && !is_first;
    if (takes_one) graphs_.next_takes_chunks = false;
    CheckRow(file, spec, role, takes_one || role == PortRole::kSourceMask);
  }

  void ReadOutputs(const GraphFile& file, bool is_first, DecoderGraph& result) {
    const std::vector<ValueId> all = std::exchange(result.graph.outputs, {});
    const std::string logits = settings_.names.logits.empty() ? "logits" : settings_.names.logits;
    if (const std::optional<size_t> found = FindOutput(file, {&logits, 1})) {
      result.graph.outputs.push_back(all[*found]);
      const ValueSpec& spec = file.model.report.summary.outputs[*found];
      if (spec.kind != ValueKind::kTensor || !IsFloat(spec.dtype)) {
        Refuse(file, absl::StrCat("output ", Quoted(logits)),
               absl::StrCat("it must hold floats, but is ", spec.TypeString()));
      }
    } else {
      Refuse(file, "graph", absl::StrCat("it has no output ", Quoted(logits)));
    }
    for (int i = 0; i < std::ssize(graphs_.entries); ++i) {
      const CacheEntry& entry = graphs_.entries[i];
      if (!entry.grows && !is_first) {
        if (graphs_.first || !files_.encoder) continue;
        Refuse(file, absl::StrCat("input ", Quoted(entry.name)),
               "no graph for the first step computes it");
        continue;
      }
      const std::vector<std::string> names = PresentNames(entry.name, settings_.names);
      const std::optional<size_t> found = FindOutput(file, names);
      if (!found || file.model.report.summary.outputs[*found].dtype != entry.dtype) {
        Refuse(file, "graph",
               absl::StrCat("it has no ", entry.dtype, " output ", Quoted(names.front()),
                            " for the input ", Quoted(entry.name)));
        continue;
      }
      result.graph.outputs.push_back(all[*found]);
      result.presents.push_back(i);
    }
  }

  DecoderGraph ReadEncoder(const GraphFile& file) {
    DecoderGraph result = {.graph = file.model.graph};
    for (size_t i = 0; i < file.model.feeds.size(); ++i) {
      const ValueSpec& spec = SpecOf(file, i);
      if (spec.name == "input_features") {
        result.ports.push_back({PortRole::kSource});
        if (!IsFloat(spec.dtype) || spec.shape.size() != 3) {
          Refuse(file, spec,
                 absl::StrCat("it must be floats of [batch,bands,frames], but is ",
                              spec.TypeString()));
        }
      } else if (IsOneOf(spec.name, {"input_ids", "attention_mask"})) {
        result.ports.push_back(
            {spec.name == "input_ids" ? PortRole::kTokens : PortRole::kSourceMask});
        CheckRow(file, spec, result.ports.back().role, /*may_be_fixed=*/false);
      } else {
        Refuse(file, spec, "onnxd does not know what an encoder takes there");
      }
    }
    if (std::ranges::count_if(result.ports, std::not_fn(&Port::is_positional)) != 1) {
      Refuse(file, "graph", "it must take either \"input_ids\" or \"input_features\"");
    }
    const size_t output =
        FindOutput(file, std::vector<std::string>{"last_hidden_state"}).value_or(0);
    const ValueSpec& spec = file.model.report.summary.outputs[output];
    if (spec.shape.size() == 3 && IsKnown(spec.shape[1])) {
      graphs_.fixed_source_length = spec.shape[1];
    }
    result.graph.outputs = {result.graph.outputs[output]};
    result.graph.RemoveUnused();
    return result;
  }

  // A size that a past leaves dynamic is the batch, or is given by the present or the settings.
  void CompleteShapes(const GraphFile& file) {
    for (const DecoderGraph* graph : {graphs_.first ? &*graphs_.first : nullptr, &graphs_.next}) {
      for (size_t i = 0; graph != nullptr && i < graph->presents.size(); ++i) {
        Shape& shape = graphs_.entries[graph->presents[i]].shape;
        const ValueInfo& present = graph->graph.values[graph->graph.outputs[1 + i]];
        for (int axis = 0; present.rank() == std::ssize(shape) && axis < present.rank(); ++axis) {
          if (!IsKnown(shape[axis])) shape[axis] = std::max(present.dim(axis), kUnknown);
        }
      }
    }
    for (CacheEntry& entry : graphs_.entries) {
      Shape& shape = entry.shape;
      shape[entry.axis] = 1;
      const auto batch = std::ranges::find(shape, kUnknown);
      if (batch - shape.begin() < std::min(entry.axis, 2)) *batch = 1;
      if (!IsKnown(shape.back()) && settings_.head_size > 0) shape.back() = settings_.head_size;
      if (IsKnown(shape) && CheckElementCount(shape).ok() && ElementCount(shape) > 0) continue;
      Refuse(file, absl::StrCat("input ", Quoted(entry.name)),
             absl::StrCat("its shape for one token is ", ShapeString(shape),
                          ", and neither the graph nor a config file gives a usable one"));
    }
  }

  static constexpr std::string_view kNeedsEncoder = "it needs an encoder, but there is none";

  GraphFiles files_;
  const DecoderFiles& settings_;
  const RunControl& control_;
  FindingLog& log_;
  DecoderGraphs graphs_;
  absl::flat_hash_map<std::string, int> entry_of_;
};

}  // namespace

DecoderGraphs ReadSignatures(GraphFiles files, const DecoderFiles& settings,
                             const RunControl& control, FindingLog& log) {
  return SignatureReader(std::move(files), settings, control, log).Read();
}

}  // namespace onnxd
