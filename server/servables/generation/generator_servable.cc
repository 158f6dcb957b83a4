#include "server/servables/generation/generator_servable.h"

#include <algorithm>
#include <utility>

#include "server/common/allocator.h"
#include "server/servables/generation/batcher.h"
#include "server/servables/generation_parameters.h"
#include "server/servables/task/task_signature.h"

namespace onnxd {
namespace {

class GeneratorServable final : public Servable {
 public:
  GeneratorServable(Generator generator, std::shared_ptr<Servable> graph, Scheduler& scheduler,
                    std::shared_ptr<ModelStats> stats)
      : task_(generator.jobs->info()),
        weight_bytes_(generator.decoder->info().weight_bytes),
        graph_(std::move(graph)),
        signature_(TaskSignature(task_, graph_->signature())),
        // Whoever drops the last reference also gives the model's memory back to the system.
        batcher_(new Batcher(std::move(generator), signature_, scheduler, std::move(stats)),
                 [](const Batcher* unused) {
                   delete unused;
                   PurgeFreedMemory();
                 }) {}

  const ServingConfig& signature() const override { return signature_; }
  int64_t resident_bytes() const override { return weight_bytes_; }
  const TaskInfo* task() const override { return &task_; }

  void Submit(InferRequest request, std::unique_ptr<ReplySink> sink) override {
    if (!IsForTask(request)) return graph_->Submit(std::move(request), std::move(sink));
    if (const absl::Status options = ApplyOptionInputs(request); !options.ok()) {
      return sink->Finish(options);
    }
    batcher_->Submit(std::move(request), std::move(sink));
  }

 private:
  // A decoder's graph takes no strings. A request with neither kind of input gets the error of the
  // signature that clients are shown.
  bool IsForTask(const InferRequest& request) const {
    const auto is_string = [](const NamedValue& input) {
      return input.value.dtype() == DType::kString;
    };
    const auto is_in = [&](const std::vector<TensorConfig>& inputs) {
      return std::ranges::any_of(request.inputs, [&](const NamedValue& input) {
        return std::ranges::count(inputs, input.name, &TensorConfig::name) > 0;
      });
    };
    if (is_in(graph_->signature().inputs)) return false;
    return signature_.settings.task_signature || is_in(task_.inputs) ||
           std::ranges::any_of(request.inputs, is_string);
  }

  const TaskInfo task_;
  const int64_t weight_bytes_;
  const std::shared_ptr<Servable> graph_;
  const ServingConfig signature_;
  const std::shared_ptr<Batcher> batcher_;
};

}  // namespace

std::shared_ptr<Servable> MakeGeneratorServable(Generator generator,
                                                std::shared_ptr<Servable> graph,
                                                Scheduler& scheduler,
                                                std::shared_ptr<ModelStats> stats) {
  return std::make_shared<GeneratorServable>(std::move(generator), std::move(graph), scheduler,
                                             std::move(stats));
}

}  // namespace onnxd
