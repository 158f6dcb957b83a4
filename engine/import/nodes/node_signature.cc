#include "engine/import/nodes/node_signature.h"

#include <onnx/defs/schema.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/base/text.h"
#include "engine/import/nodes/left_out_operators.h"
#include "engine/import/nodes/schemas.h"
#include "engine/ops/common/builtin_operators.h"

namespace onnxd {
namespace {

void ReportUnknownOperator(const std::string& domain, const std::string& name, const Place& place,
                           FindingLog& log) {
  if (const std::optional<LeftOutReason> reason = FindLeftOutOperator(domain, name)) {
    return log.Error("unsupported-operator", place,
                     absl::StrCat("onnxd does not run ", Quoted(name), ": ", reason->why),
                     reason->advice);
  }
  for (const OperatorSpec* spec : BuiltinOperators().All()) {
    if (!absl::EqualsIgnoreCase(spec->name, name)) continue;
    return log.Error("operator-unknown", place,
                     absl::StrCat(Quoted(DomainName(domain)), " has no operator ", Quoted(name)),
                     absl::StrCat("There is ", spec->name, " in ", DomainName(spec->domain)));
  }
  const bool is_onnx = domain == kOnnxDomain || domain == kMlDomain;
  log.Error(is_onnx ? "operator-unknown" : "unsupported-operator", place,
            is_onnx ? absl::StrCat(Quoted(DomainName(domain)), " has no operator ", Quoted(name))
                    : absl::StrCat("onnxd has no operator ", Quoted(name), " of the domain ",
                                   Quoted(domain), ", and no function in the model defines it"),
            "Export the model with standard operators, or define this one as an ONNX function");
}

std::optional<int64_t> ImportedOpset(const Scope& scope, const std::string& domain,
                                     FindingLog& log) {
  const Place place = {"opset_import", "opset_import"};
  const int64_t newest = MaxOpset(domain).value_or(1);
  const auto found = scope.opsets().find(domain);
  if (found == scope.opsets().end()) {
    log.Error("opset-missing", place,
              absl::StrCat("nodes use the domain ", DomainName(domain),
                           ", but no opset of it is imported"),
              scope.opsets().empty() ? "The file may be truncated: the imports come last in it"
                                     : "Add the opset that the model was exported for");
  } else if (found->second < 1) {
    log.Error("opset-missing", place,
              absl::StrCat(DomainName(domain), " is imported at opset ", found->second,
                           ", but opsets start at 1"));
  } else if (found->second > newest) {
    log.Error("unsupported-opset", place,
              absl::StrCat(DomainName(domain), " is imported at opset ", found->second,
                           ", but the newest that onnxd knows is ", newest),
              absl::StrCat("Export the model for opset ", newest, " or lower"));
  } else {
    return found->second;
  }
  return std::nullopt;
}

std::string Range(int least, int most) {
  if (least == most) return absl::StrCat(least);
  if (most == std::numeric_limits<int>::max()) return absl::StrCat("at least ", least);
  return absl::StrCat(least, " to ", most);
}

}  // namespace

std::optional<Signature> ResolveOperator(const Scope& scope, const onnx::NodeProto& node,
                                         const Place& place, FindingLog& log) {
  const std::string domain(CanonicalDomain(node.domain()));
  const std::string& name = node.op_type();
  const OperatorRegistry& operators = BuiltinOperators();
  if (domain == "ai.onnx.preview.training" || domain == "ai.onnx.training") {
    log.Error("unsupported-operator", place, "it is a training operator, and onnxd only infers",
              "Export the model for inference");
    return std::nullopt;
  }
  if (!MaxOpset(domain)) {
    ReportUnknownOperator(domain, name, place, log);
    return std::nullopt;
  }
  const std::optional<int64_t> opset = ImportedOpset(scope, domain, log);
  if (!opset) return std::nullopt;

  const onnx::OpSchema* schema = FindSchema(domain, name, *opset);
  if (schema == nullptr) {
    // An operator that ONNX never defined, or the form it had before ONNX adopted it.
    if (const OperatorSpec* spec = operators.Find(domain, name, 1)) return Signature{nullptr, spec};
    schema = FirstSchema(domain, name);
  }
  if (schema != nullptr && schema->since_version() > *opset) {
    log.Warn("operator-of-other-opset", place,
             absl::StrCat(name, " exists only from opset ", schema->since_version(), " on"),
             "It is read as it is defined there");
  }
  if (schema == nullptr) {
    ReportUnknownOperator(domain, name, place, log);
    return std::nullopt;
  }
  if (schema->deprecated() && operators.Find(domain, name, schema->since_version()) == nullptr) {
    if (const onnx::OpSchema* earlier = FindSchema(domain, name, schema->since_version() - 1)) {
      log.Warn("operator-of-other-opset", place,
               absl::StrCat(name, " was withdrawn in opset ", schema->since_version()),
               "It is read as it was last defined");
      schema = earlier;
    }
  }
  const OperatorSpec* spec = operators.Find(domain, name, schema->since_version());
  if (spec == nullptr && !schema->HasFunction() && !schema->HasContextDependentFunction()) {
    log.Error("unsupported-operator", place, absl::StrCat("onnxd does not run ", name),
              "docs/operators.md lists the operators that it runs");
    return std::nullopt;
  }
  return Signature{schema, spec, schema->since_version()};
}

bool CheckArity(const Signature& signature, const onnx::NodeProto& node,
                std::span<const ValueInfo* const> inputs, const Place& place, FindingLog& log) {
  const auto& [schema, spec, version] = signature;
  bool fits = true;
  const auto refuse = [&](std::string_view message) {
    log.Error("node-arity", place, message);
    fits = false;
  };
  const auto check_count = [&](std::string_view what, int count, int least, int most) {
    if (count < least || count > most) {
      refuse(absl::StrFormat("the number of %s must be %s, but is %d", what, Range(least, most),
                             count));
    }
  };
  const int input_count = static_cast<int>(inputs.size());
  check_count("inputs", input_count, schema ? schema->min_input() : spec->min_inputs,
              schema ? schema->max_input() : spec->max_inputs);
  check_count("outputs", node.output_size(), schema ? schema->min_output() : 1,
              schema ? schema->max_output() : spec->max_outputs);
  if (!fits) return false;

  for (int i = 0; i < input_count; ++i) {
    if (inputs[i] != nullptr) continue;
    if (schema == nullptr) {
      if (i < spec->min_inputs) refuse(absl::StrCat("input ", i, " is required, but is left out"));
      continue;
    }
    const size_t formal = std::min<size_t>(i, schema->inputs().size() - 1);
    if (schema->inputs()[formal].GetOption() == onnx::OpSchema::Optional) continue;
    // Opset 11 requires these placeholders, which are optional in every later opset.
    if (schema->Name() == "Resize" && version == 11 && i > 0) continue;
    refuse(absl::StrCat("input ", i, " (", InputParameter(*schema, i).name,
                        ") is required, but is left out"));
  }
  for (int i = 0; i < node.output_size(); ++i) {
    const bool required = schema ? OutputParameter(*schema, i).required : i == 0;
    if (required && node.output(i).empty())
      refuse(absl::StrCat("output ", i, " is required, but has no name"));
  }
  return fits;
}

bool CheckInputTypes(const Signature& signature, const onnx::NodeProto& node,
                     std::span<const ValueInfo* const> inputs, const Place& place,
                     FindingLog& log) {
  const onnx::OpSchema* schema = signature.schema;
  bool fits = true;
  absl::InlinedVector<std::pair<std::string_view, int>, 4> bound;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (inputs[i] == nullptr || IsInvalid(*inputs[i])) continue;
    const ValueInfo& input = *inputs[i];
    const Parameter parameter = schema ? InputParameter(*schema, i) : Parameter{"a tensor"};
    const auto mismatch = [&](std::string_view expected) {
      return absl::StrFormat("input %d (%s) must be %s, but %s is %s", i, parameter.name, expected,
                             Quoted(node.input(i)), input.ToString());
    };
    const auto refuse = [&](std::string_view expected) {
      log.Error("input-type-mismatch", place, mismatch(expected));
      fits = false;
    };
    if (schema == nullptr) {
      if (!input.is_tensor()) refuse("a tensor");
      continue;
    }
    if (!AllowedTypes(*schema, i, input).contains(input.dtype)) {
      const onnx::OpSchema& newest = *NewestSchema(*schema);
      if (InputParameter(newest, i).name != parameter.name ||
          !AllowedTypes(newest, i, input).contains(input.dtype)) {
        refuse(DescribeAllowedTypes(*schema, i, input));
        continue;
      }
      log.Warn("type-of-other-opset", place, mismatch(DescribeAllowedTypes(*schema, i, input)),
               "Later opsets allow that type, and it is read as they define it");
    }
    if (!parameter.homogeneous) continue;
    const auto earlier =
        std::ranges::find(bound, parameter.constraint, [](auto& b) { return b.first; });
    if (earlier == bound.end()) {
      bound.emplace_back(parameter.constraint, i);
    } else if (inputs[earlier->second]->dtype != input.dtype) {
      refuse(absl::StrFormat("%v, as input %d %s is", inputs[earlier->second]->dtype,
                             earlier->second, Quoted(node.input(earlier->second))));
    }
  }
  return fits;
}

std::optional<DType> ComputeType(const OperatorSpec& spec, DType type) {
  if (spec.types.contains(type)) return type;
  if (IsHalf(type) && spec.types.contains(DType::kFloat32)) return DType::kFloat32;
  for (const DType wide : {DType::kInt32, DType::kInt64}) {
    if (IsInteger(type) && StoredBits(type) < StoredBits(wide) && spec.types.contains(wide))
      return wide;
  }
  return std::nullopt;
}

DTypeSet ServedTypes(const OperatorSpec& spec, const onnx::OpSchema* schema) {
  DTypeSet allowed = DTypeSet::All();
  if (schema != nullptr && !schema->inputs().empty()) {
    allowed = AllowedTypes(*schema, spec.typed_input, {}) |
              AllowedTypes(*schema, spec.typed_input, {.kind = ValueKind::kSequence});
  }
  DTypeSet served;
  for (int number = 1; number < kDTypeCount; ++number) {
    const auto type = static_cast<DType>(number);
    if (allowed.contains(type) && ComputeType(spec, type)) served.Add(type);
  }
  return served;
}

}  // namespace onnxd
