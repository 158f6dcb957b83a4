#pragma once

#include "server/cli/commands/serve_settings.h"

namespace onnxd {

// Starts the listeners, loads the models, and serves until SIGTERM or SIGINT. Gives the exit code.
// Call it before the process has other threads.
int RunServer(ServeSettings& settings);

}  // namespace onnxd
