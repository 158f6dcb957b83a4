// The pieces of requests and replies that several task routes share.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/tasks/serve_task.h"

namespace onnxd::rest {

using Texts = std::vector<std::string_view>;

// The member `key`, which must be there.
absl::StatusOr<const JsonValue*> Member(const JsonValue& object, std::string_view key);
// The items of an array, or else the value itself.
std::span<const JsonValue> Items(const JsonValue& value);
// The member `key`: a string, or an array of them.
absl::StatusOr<Texts> ReadTexts(const JsonValue& object, std::string_view key);
// The member `key` as an integer of 1 or more, or nullopt if it is absent.
absl::StatusOr<std::optional<int64_t>> ReadCount(const JsonValue& object, std::string_view key);

// An array of token ids, as TaskOptions::texts_are_ids has them. `key` is for messages.
absl::StatusOr<std::string> PackTokenIds(const JsonValue& ids, std::string_view key);

// Takes the members of `object` that are task options, and ignores the others.
void ReadOptions(const JsonValue& object, TaskOptions& options);

absl::Status AddInput(std::string_view name, const Texts& texts, InferRequest& request);
// For a text classifier or a reranker. A null view in `seconds` means that there is no pair.
absl::Status AddPairs(const TaskInfo& task, const Texts& firsts, const Texts& seconds,
                      InferRequest& request);

// Asks for the one output that has a score for each label.
void AskForScores(const TaskInfo& task, InferRequest& request);

// The positions of the `count` highest scores, highest first. NaN comes last.
std::vector<int64_t> BestFirst(std::span<const float> scores, std::optional<int64_t> count = {});

// The one string of the output `name`. Empty if the response lacks it.
std::string_view TextOf(const InferResponse& response, std::string_view name);

// Row `index` of a float32 output.
std::span<const float> Row(const Tensor& output, int64_t index);

// JSON has no NaN or infinity, and these routes' clients are strict, so those are written as null.
void WriteNumber(float value, JsonWriter& json);
void WriteNumbers(std::span<const float> values, JsonWriter& json);

// Writes the first output as [[float]].
absl::Status WriteRows(const InferResponse& response, CountedJson& json);
// Writes [{label,score}], best first, for each row of the first output. Unless `nested`, there is
// one row, and no array around it.
ReplyWriter LabelsWriter(const TaskInfo& task, bool nested, std::optional<int64_t> top_k = {});
// Likewise for an output that holds JSON.
ReplyWriter JsonOutputWriter(bool nested);

}  // namespace onnxd::rest
