#pragma once

#include <spdlog/sinks/sink.h>

#include <memory>

namespace onnxd {

// A sink for a pipe, socket or terminal, whose reader may stall. Logging only queues the line, and
// a thread writes it. Past 1 MiB of waiting lines, new ones are dropped, and a later line says how
// many. flush() waits 200 ms at most.
std::shared_ptr<spdlog::sinks::sink> NewPipeSink(int descriptor);

}  // namespace onnxd
