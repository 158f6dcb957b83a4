// onnxd serve.
#include <memory>

#include "server/cli/commands/commands.h"
#include "server/cli/commands/serve_settings.h"
#include "server/cli/server_process.h"

namespace onnxd {

Command ServeCommand() {
  const auto settings = std::make_shared<ServeSettings>();
  return {
      .name = "serve",
      .summary = "Serve models over gRPC and REST.",
      .details = R"(Every setting can also come from a variable (ONNXD_GRPC_PORT=9000) or from the
--config file (grpc-port = 9000). A flag wins over a variable, and that over the file.
A SIZE may have a unit: 500MB, 2GiB. tritonserver's flags are taken too: see docs/migrating.md.

Examples:
  onnxd serve --demo
  onnxd serve --model-repository /models --host 0.0.0.0 --admin-token-file token.txt)",
      .flags = ServeFlags(*settings),
      .configurable = true,
      .run = [settings] { return RunServer(*settings); }};
}

}  // namespace onnxd
