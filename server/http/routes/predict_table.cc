#include "server/http/routes/predict_table.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/api/retry_request.h"
#include "server/api/wire_tensor.h"
#include "server/api/worker_pool.h"
#include "server/common/json_reader.h"
#include "server/http/routes/infer_json.h"
#include "server/http/routes/predictions.h"
#include "server/processors/records/csv_table.h"
#include "server/processors/records/json_table.h"

namespace onnxd::rest {
namespace {

// How a model takes rows.
struct RowLayout {
  TableSchema schema;
  // For each input, whether it is a scalar, which has no axis for the rows.
  std::vector<bool> is_scalar;
  // The number of rows that every run must have, or 0.
  int64_t fixed_rows = 0;
};

absl::Status CheckIsColumn(const TensorConfig& input, const ServingConfig& config) {
  std::string_view name = input.name;
  const bool is_map =
      absl::ConsumeSuffix(&name, ".keys") &&
      std::ranges::count(config.inputs, absl::StrCat(name, ".values"), &TensorConfig::name) > 0;
  if (!is_map && !DatatypeName(input.dtype).empty()) return absl::OkStatus();
  return Invalid("input %s is %s, which a table cannot hold%s", Quoted(name),
                 is_map ? "a map" : DTypeName(input.dtype),
                 is_map ? "; use /v2/models/NAME/infer" : "");
}

absl::StatusOr<RowLayout> LayoutOf(const ServingConfig& config) {
  RowLayout layout;
  TableSchema& schema = layout.schema;
  for (const TensorConfig& input : config.inputs) {
    if (input.optional) {
      schema.optional_inputs.emplace_back(input.name);
      continue;
    }
    RETURN_IF_ERROR(CheckIsColumn(input, config));
    Shape shape = input.reshape.value_or(input.dims);
    if (config.max_batch_size > 0) shape.insert(shape.begin(), kUnknown);
    if (const int64_t rows = shape.empty() ? 1 : shape[0]; IsKnown(rows)) {
      if (rows == 0 || (layout.fixed_rows > 0 && rows != layout.fixed_rows)) {
        return Invalid(
            "the first axis of input %s is fixed at %d, so the inputs cannot share a table's rows; "
            "use /v2/models/NAME/infer",
            Quoted(input.name), rows);
      }
      layout.fixed_rows = rows;
    }
    layout.is_scalar.push_back(shape.empty());
    if (!shape.empty()) shape.erase(shape.begin());
    schema.inputs.push_back(
        {input.name, input.dtype, input.any_rank ? std::nullopt : std::optional(shape)});
  }
  if (schema.inputs.empty()) return Invalid("the model has no input that a table could fill");
  if (schema.inputs.size() == 1 && !config.settings.columns.empty()) {
    schema.columns = config.settings.columns;
    schema.inputs[0].row_shape = Shape{std::ssize(schema.columns)};
  }
  return layout;
}

// curl calls every body a form unless told otherwise, and KServe's client sends no Content-Type.
bool IsJson(std::string_view content_type, std::string_view body) {
  if (absl::StrContainsIgnoreCase(content_type, "json")) return true;
  if (absl::StrContainsIgnoreCase(content_type, "csv")) return false;
  body = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(body, "\xEF\xBB\xBF"));
  return body.starts_with('{') || body.starts_with('[');
}

absl::Status ReadParameters(std::string_view json, InferRequest& request) {
  ASSIGN_OR_RETURN(const JsonValue parameters, ParseOptionalJsonObject(json));
  for (const std::string_view key : {"priority", "timeout"}) {
    ASSIGN_OR_RETURN(const int64_t value, parameters.Get<int64_t>(key, 0));
    RETURN_IF_ERROR(request.SetParameter(key, value));
  }
  return absl::OkStatus();
}

// Sets the parameters of `request` too.
absl::StatusOr<Table> ReadBody(const Call& call, const TableSchema& schema, InferRequest& request) {
  const std::string_view content_type = call.request.Header("Content-Type");
  if (call.body.empty() || absl::StartsWithIgnoreCase(content_type, "multipart/")) {
    return Invalid("expected JSON or CSV, but the body is %s; with curl, use --data-binary @FILE",
                   call.body.empty() ? "empty" : "a multipart form");
  }
  if (!IsJson(content_type, call.body)) return ReadCsvTable(call.body, schema, request.control);
  ASSIGN_OR_RETURN(JsonTable json, ReadJsonTable(call.body, schema, request.control));
  RETURN_IF_ERROR(ReadParameters(json.parameters, request));
  return std::move(json.table);
}

// One call. Its runs go one after another, so a long table takes one place in the model's queue.
// Only one thread works on it at a time.
class TablePrediction : public std::enable_shared_from_this<TablePrediction> {
 public:
  TablePrediction(ModelVersionPtr model, Call& call, Respond respond)
      : model_(std::move(model)),
        call_(call),
        respond_(std::move(respond)),
        request_{.model_name = call.name,
                 .control = {.cancelled = call.cancelled},
                 .trace = {call.request.record}} {}

  void Start() {
    request_.malformed = Decode();
    Continue();
  }

 private:
  absl::Status Decode() {
    const ServingConfig& config = model_->config();
    ASSIGN_OR_RETURN(layout_, LayoutOf(config));
    ASSIGN_OR_RETURN(table_, ReadBody(call_, layout_.schema, request_));
    const int64_t fixed = layout_.fixed_rows;
    if (fixed > 0 && table_.rows % fixed != 0) {
      return Invalid(
          "the first axis of the model's inputs is fixed at %d, so expected a multiple of %d rows, "
          "but got %d",
          fixed, fixed, table_.rows);
    }
    max_rows_ = fixed > 0 ? fixed : config.max_batch_size > 0 ? config.max_batch_size : table_.rows;
    // What a run's output takes beside its elements, which count themselves.
    constexpr int64_t kBytesPerOutput = 512;
    const int64_t runs = CeilDiv(table_.rows, max_rows_);
    ASSIGN_OR_RETURN(memory_,
                     Reservation::Make(runs * kBytesPerOutput * std::ssize(config.outputs)));
    return absl::OkStatus();
  }

  InferRequest NextRequest() {
    InferRequest request = request_;
    request.malformed.Update(request.control.Check());
    if (!request.malformed.ok()) return request;
    const int64_t rows = std::min(max_rows_, table_.rows - next_row_);
    for (size_t i = 0; i < table_.tensors.size(); ++i) {
      const Tensor& whole = table_.tensors[i];
      Shape shape = whole.shape();
      shape[0] = rows;
      if (layout_.is_scalar[i]) shape.erase(shape.begin());
      request.inputs.push_back({std::string(layout_.schema.inputs[i].name),
                                whole.View(shape, whole.size() / table_.rows * next_row_)});
    }
    runs_.push_back({.rows = rows});
    next_row_ += rows;
    return request;
  }

  // Short runs end before SubmitHolding returns. They are followed up in a loop, which gives way to
  // other work each millisecond.
  void Continue() {
    const auto yield_at = RunControl::Clock::now() + std::chrono::milliseconds(1);
    do {
      one_is_done_ = false;
      SubmitHolding(model_, NextRequest(),
                    [self = shared_from_this()](absl::StatusOr<InferResponse> result) {
                      if (self->Take(std::move(result)) && self->one_is_done_.exchange(true)) {
                        self->OnCodecThread(&TablePrediction::Continue);
                      }
                    });
      if (!one_is_done_.exchange(true)) return;
    } while (RunControl::Clock::now() < yield_at);
    OnCodecThread(&TablePrediction::Continue);
  }

  // Returns whether more runs are needed. If not, it sees to the response.
  bool Take(absl::StatusOr<InferResponse> result) {
    if (!result.ok()) {
      respond_(ErrorResponse(WithRows(result.status())));
      return false;
    }
    runs_.back().outputs = std::move(result->outputs);
    if (next_row_ < table_.rows) return true;
    table_.tensors.clear();
    if (runs_.size() > 1 || IsSlowToEncode(runs_[0].outputs, {}, /*compressed=*/false)) {
      OnCodecThread(&TablePrediction::Reply);
    } else {
      Reply();
    }
    return false;
  }

  absl::Status WithRows(const absl::Status& status) const {
    if (runs_.empty() || runs_.back().rows == table_.rows || !absl::IsInvalidArgument(status)) {
      return status;
    }
    const int64_t first = next_row_ - runs_.back().rows + 1;
    return At(first == next_row_ ? absl::StrCat("data row ", first)
                                 : absl::StrCat("data rows ", first, " to ", next_row_),
              status);
  }

  void Reply() {
    absl::StatusOr<HttpResponse> response =
        EncodePredictions(*model_, runs_, /*one_row_a_run=*/layout_.fixed_rows == 1);
    // The outputs are freed before the reply is compressed.
    runs_.clear();
    memory_ = {};
    respond_(ResponseOrError(std::move(response)));
  }

  void OnCodecThread(void (TablePrediction::*step)()) {
    call_.api.codec_threads().Run([self = shared_from_this(), step] { (*self.*step)(); });
  }

  const ModelVersionPtr model_;
  Call& call_;
  const Respond respond_;
  // What the requests of all runs share.
  InferRequest request_;
  RowLayout layout_;
  Table table_;
  int64_t max_rows_ = 0;
  int64_t next_row_ = 0;
  std::vector<PredictedRows> runs_;
  Reservation memory_;
  // Set by the return of SubmitHolding and by its callback. The later of the two goes on.
  std::atomic<bool> one_is_done_ = false;
};

}  // namespace

void PredictTable(const ModelVersionPtr& model, Call& call, const Respond& respond) {
  std::make_shared<TablePrediction>(model, call, respond)->Start();
}

}  // namespace onnxd::rest
