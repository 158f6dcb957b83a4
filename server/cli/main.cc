#include <filesystem>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "server/cli/command.h"
#include "server/cli/commands/commands.h"
#include "server/cli/completion.h"

int main(int argc, char** argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  // Manifests written for Triton start `tritonserver`, which is a link to this program.
  if (std::filesystem::path(argv[0]).filename() == "tritonserver") {
    arguments.insert(arguments.begin(), "serve");
  }
  std::vector<onnxd::Command> commands = {
      // In the order of the help.
      onnxd::ServeCommand(), onnxd::CheckCommand(), onnxd::TensorsCommand(), onnxd::UploadCommand(),
      onnxd::PullCommand(),  onnxd::InferCommand(), onnxd::RunCommand(),     onnxd::BenchCommand(),
  };
  for (onnxd::Command& command : onnxd::AdminCommands()) commands.push_back(std::move(command));
  commands.push_back(onnxd::HealthCommand());
  commands.push_back(onnxd::CompletionCommand());
  if (!arguments.empty() && arguments.front() == onnxd::kCompleteCommand) {
    std::cout << onnxd::Complete(commands, std::span(arguments).subspan(1));
    return 0;
  }
  return onnxd::RunCommandLine(commands, std::move(arguments));
}
