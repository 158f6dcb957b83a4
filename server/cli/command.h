// A subcommand, described as data. Only command_line.cc sees the parser, which is slow to compile.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace onnxd {

inline constexpr int kExitRefused = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitServerFailed = 3;

// The upper bound of duration flags, so that adding one to a time point cannot overflow.
inline constexpr double kMaxFlagSeconds = 1e6;

// A flag target whose type differs from the type that the parser reads, such as a duration or an
// enum.
template <typename Parsed>
struct Converted {
  Parsed initial;
  std::function<void(const Parsed&)> set;
};

struct Flag {
  // "--name", "--name,--other-spelling", or "NAME" for a positional argument.
  std::string names;
  // Holds the default, which the help shows. A bool needs no value, and a list may be repeated.
  std::variant<bool*, int*, int64_t*, double*, std::string*, std::vector<std::string>*,
               Converted<bool>, Converted<int64_t>, Converted<double>, Converted<std::string>,
               Converted<std::vector<std::string>>>
      target;
  std::string help;
  // Stands for the value in the help, such as "FILE". "SIZE" also allows units, as in 64MiB. A
  // "FILE", "DIR" or "ADDRESS" must not be empty.
  std::string value_name;
  bool required = false;
  // An environment variable that supplies the value if the flag is absent.
  std::string environment;
  // The allowed values of a string flag. Empty allows any.
  std::vector<std::string> choices;
  // The allowed range of a numeric flag.
  double min = 0;
  double max = std::numeric_limits<double>::infinity();
  // The heading under which the help lists it; empty to leave it out.
  std::string group = "Options";
};

// A duration, given in seconds, which may have a fraction.
template <typename Duration>
Flag SecondsFlag(std::string names, Duration& target, std::string help) {
  using Seconds = std::chrono::duration<double>;
  const auto set = [&target](double value) {
    target = std::chrono::ceil<Duration>(Seconds(value));
  };
  return {.names = std::move(names),
          .target = Converted<double>{Seconds(target).count(), set},
          .help = std::move(help),
          .value_name = "SECONDS",
          .max = kMaxFlagSeconds};
}

inline Flag MicrosecondsFlag(std::string names, std::chrono::microseconds& target,
                             std::string help) {
  const auto set = [&target](int64_t value) { target = std::chrono::microseconds(value); };
  return {.names = std::move(names),
          .target = Converted<int64_t>{target.count(), set},
          .help = std::move(help),
          .value_name = "N",
          .max = 1e6 * kMaxFlagSeconds};
}

// An enum, given by a name of its value. The help shows the first name of the default.
template <typename Enum>
Flag ChoiceFlag(std::string names, Enum& target, std::string help,
                const std::vector<std::pair<std::string, Enum>>& choices) {
  Flag flag{.names = std::move(names), .help = std::move(help), .value_name = "TEXT"};
  Converted<std::string> converted{.set = [&target, choices](const std::string& chosen) {
    for (const auto& [name, value] : choices) {
      if (name == chosen) target = value;
    }
  }};
  for (const auto& [name, value] : choices) {
    flag.choices.push_back(name);
    if (value == target && converted.initial.empty()) converted.initial = name;
  }
  flag.target = std::move(converted);
  return flag;
}

struct Command {
  std::string name;
  // One line.
  std::string summary;
  // Printed verbatim at the end of the help: examples and exit codes.
  std::string details;
  std::vector<Flag> flags;
  // If set, every flag can also come from ONNXD_FLAG_NAME, or else from the TOML file of --config.
  bool configurable = false;
  // Called once the flags are read; gives the exit code. It keeps the flags' targets alive.
  std::function<int()> run;
};

// "ONNXD_GRPC_PORT" for "grpc-port".
std::string VariableOf(std::string_view flag_name);

// Runs the command that `arguments` name, and returns the exit code. `arguments` excludes the
// program's name.
int RunCommandLine(std::span<const Command> commands, std::vector<std::string> arguments);

}  // namespace onnxd
