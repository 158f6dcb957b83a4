// The subcommands. Each is defined in a file *_command.cc, and listed in main.cc.
#pragma once

#include "server/cli/command.h"

namespace onnxd {

Command ServeCommand();
Command CheckCommand();
Command TensorsCommand();
Command UploadCommand();
Command PullCommand();
Command InferCommand();
Command RunCommand();
Command BenchCommand();
Command HealthCommand();
Command CompletionCommand();
// models, promote, rollback and delete, from models_command.cc.
std::vector<Command> AdminCommands();

}  // namespace onnxd
