// The subcommands. Each is defined in NAME_command.cc, and listed in main.cc.
#pragma once

#include "server/cli/command.h"

namespace onnxd {

Command ServeCommand();

}  // namespace onnxd
