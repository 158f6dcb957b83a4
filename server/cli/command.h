// A subcommand, described as data. Only command_line.cc sees the parser, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace onnxd {

inline constexpr int kExitRefused = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitServerFailed = 3;

struct Flag {
  // "--name", "--name,--other-spelling", or "NAME" for a positional argument.
  std::string names;
  // Holds the default, which the help shows. A bool takes no value, or "=true" or "=false".
  std::variant<bool*, int*, int64_t*, double*, std::string*, std::vector<std::string>*> target;
  std::string help;
  // Stands for the value in the help, such as "FILE". "SIZE" also allows units, as in 64MiB.
  std::string value_name;
  bool required = false;
  // A variable that gives the value if the flag is absent.
  std::string environment;
  // For a string: the values allowed, if not all are.
  std::vector<std::string> choices;
  // For a number.
  double min = 0;
  double max = std::numeric_limits<double>::infinity();
  // The heading under which the help lists it.
  std::string group = "Options";
};

struct Command {
  std::string name;
  // One line.
  std::string summary;
  // Ends the help, line for line: examples and exit codes.
  std::string details;
  std::vector<Flag> flags;
  // If set, every flag can also come from ONNXD_FLAG_NAME, or else from the TOML file of --config.
  bool configurable = false;
  // Called once the flags are read; gives the exit code. It keeps the flags' targets alive.
  std::function<int()> run;
};

// Runs the command that `arguments` name, and gives the exit code. They exclude the program's name.
int RunCommandLine(std::span<const Command> commands, std::vector<std::string> arguments);

}  // namespace onnxd
