#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>
#include <optional>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "engine/base/guarded.h"
#include "server/api/version.h"
#include "server/cli/command.h"
#include "server/cli/output.h"

namespace onnxd {
namespace {

CLI::Validator Within(double min, double max) {
  const auto check = [min, max](const std::string& text) -> std::string {
    double value = 0;
    if (!CLI::detail::lexical_cast(text, value)) return "expected a number, but got " + text;
    if (value >= min && value <= max) return {};
    std::ostringstream message;
    message << "expected " << (value > max ? "at most " : "at least ") << (value > max ? max : min)
            << ", but got " << text;
    return message.str();
  };
  return {check, ""};
}

// The parser would split "[1, 2]" into items, so such an argument is escaped with a leading space.
bool IsBracketed(std::string_view text) { return text.starts_with('[') && text.ends_with(']'); }

std::string WithoutBracketEscape(std::string text) {
  if (text.starts_with(' ') && IsBracketed(std::string_view(text).substr(1))) text.erase(0, 1);
  return text;
}

// The parser would read "010" as an octal number.
std::string WithoutLeadingZeros(std::string text) {
  while (text.size() > 1 && text[0] == '0' && absl::ascii_isdigit(text[1])) text.erase(0, 1);
  return text;
}

// An unset shell variable must not turn off the token or the certificate that it was to name.
std::string RefuseEmpty(const std::string& text) {
  return text.empty() ? "expected a value, but it is empty" : "";
}

template <typename T>
CLI::Option* AddOption(CLI::App& app, const Flag& flag, const Converted<T>& target) {
  CLI::Option* option = app.add_option_function<T>(flag.names, target.set, flag.help);
  if (flag.value_name == "SIZE") option->transform(CLI::AsSizeValue(true).description(""));
  if constexpr (std::is_arithmetic_v<T>) {
    option->transform(WithoutLeadingZeros)->check(Within(flag.min, flag.max));
  } else {
    if (flag.value_name == "FILE" || flag.value_name == "DIR" || flag.value_name == "ADDRESS") {
      option->check(RefuseEmpty);
    }
    option->transform(WithoutBracketEscape);
  }
  if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    // A list flag takes one value per occurrence, so that it does not swallow positional arguments.
    if (option->nonpositional()) option->allow_extra_args(false);
    if (target.initial.size() == 1) option->default_str(target.initial.front());
  } else {
    option->multi_option_policy(option->nonpositional() ? CLI::MultiOptionPolicy::TakeLast
                                                        : CLI::MultiOptionPolicy::Throw);
    if (target.initial != T{}) option->default_str(CLI::detail::to_string(target.initial));
  }
  return option->type_name(flag.value_name);
}

template <typename T>
CLI::Option* AddOption(CLI::App& app, const Flag& flag, T* target) {
  return AddOption(app, flag, Converted<T>{*target, [target](const T& value) { *target = value; }});
}

CLI::Option* AddOption(CLI::App& app, const Flag& flag, bool* target) {
  return app.add_flag(flag.names, *target, flag.help);
}

CLI::Option* AddOption(CLI::App& app, const Flag& flag, const Converted<bool>& target) {
  const auto set = [set = target.set](int64_t count) { set(count > 0); };
  return app.add_flag_function(flag.names, set, flag.help)->take_last();
}

CLI::Option* AddFlag(CLI::App& app, const Flag& flag) {
  CLI::Option* option =
      std::visit([&](const auto& target) { return AddOption(app, flag, target); }, flag.target);
  if (!flag.choices.empty()) option->check(CLI::IsMember(flag.choices));
  if (option->nonpositional()) option->group(flag.group);
  return option->required(flag.required)->envname(flag.environment);
}

// Fills the options that neither a flag nor the environment has set.
void ReadConfigFile(CLI::App& app, const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  if (absl::StrContains(text.view(), '\0')) {
    throw CLI::ValidationError(path, "expected UTF-8 text; save the file in that encoding");
  }
  std::istringstream stream(absl::StrReplaceAll(absl::StripPrefix(text.view(), "\xEF\xBB\xBF"),
                                                {{"\r\n", "\n"}, {"\r", "\n"}}));
  app.allow_config_extras(CLI::config_extras_mode::error);
  try {
    app.parse_from_stream(stream);
  } catch (const CLI::ParseError& error) {
    throw CLI::ValidationError(
        path, absl::StrReplaceAll(error.what(), {{"INI was not able to parse", "unknown key"}}));
  }
}

// Returns the exit code if the program should end here: after printing the help, or on a usage
// error.
std::optional<int> Parse(CLI::App& app, std::vector<std::string> arguments,
                         const std::string& config_path = {}) {
  try {
    std::ranges::reverse(arguments);
    app.parse(arguments);
    if (!config_path.empty()) ReadConfigFile(app, config_path);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitUsage;
  }
}

// Rewrites two spellings that the parser would misread: "--name=", for which it takes the next
// argument as the value, and Triton's "--switch false". Only for a command without positionals.
std::vector<std::string> NormalizeArguments(const CLI::App& app, std::vector<std::string> given) {
  std::vector<std::string> arguments;
  const auto is_switch = [&](const std::string& name) {
    const CLI::Option* option = name.starts_with("--") ? app.get_option_no_throw(name) : nullptr;
    return option != nullptr && option->get_items_expected_max() == 0;
  };
  for (std::string& argument : given) {
    if (argument.starts_with("--") && argument.find('=') == argument.size() - 1) {
      argument.pop_back();
      arguments.insert(arguments.end(), {argument, ""});
    } else if (!arguments.empty() && is_switch(arguments.back()) && !argument.empty() &&
               !argument.starts_with('-')) {
      arguments.back() += "=" + argument;
    } else {
      arguments.push_back(std::move(argument));
    }
  }
  return arguments;
}

// The parser silently skips a variable with an invalid value, so a variable is turned into a flag,
// unless that flag is given.
void AddEnvironment(const CLI::Option& option, std::vector<std::string>& arguments) {
  const std::string& name = option.get_lnames().front();
  const auto gives_option = [&](const std::string& argument) {
    return argument.starts_with("--") &&
           option.check_lname(argument.substr(2, argument.find('=') - 2));
  };
  const char* value = std::getenv(VariableOf(name).c_str());
  if (value == nullptr || std::ranges::any_of(arguments, gives_option)) return;
  // An empty variable counts as unset, except where that would leave the server open.
  if (*value == '\0' && !name.ends_with("token-file")) return;
  // Kubernetes sets variables such as ONNXD_METRICS_PORT=tcp://... for a Service of that name.
  if (name.ends_with("port") && std::string_view(value).starts_with("tcp://")) return;
  arguments.insert(arguments.begin(), "--" + name + "=" + value);
}

int Run(const Command& command, std::vector<std::string> arguments) {
  CLI::App app(command.summary, "onnxd " + command.name);
  app.footer(command.details);
  app.get_formatter()->enable_footer_formatting(false);
  app.get_formatter()->column_width(36);
  app.get_formatter()->long_option_alignment_ratio(0.15F);
  app.get_help_ptr()->group("Options");
  std::string config_path;
  if (command.configurable) {
    CLI::Option* config = app.add_option("--config", config_path, "A TOML file of these settings");
    config->type_name("FILE")->check(CLI::Validator(CLI::ExistingFile).description(""));
    config->group("Options")->configurable(false)->take_last();
    AddEnvironment(*config, arguments);
  }
  for (const Flag& flag : command.flags) {
    const CLI::Option* option = AddFlag(app, flag);
    if (command.configurable) AddEnvironment(*option, arguments);
  }
  for (std::string& argument : arguments) {
    if (!command.configurable && IsBracketed(argument)) argument.insert(0, " ");
  }
  if (command.configurable) arguments = NormalizeArguments(app, std::move(arguments));
  if (const std::optional<int> code = Parse(app, std::move(arguments), config_path)) return *code;
  const absl::StatusOr<int> code = Guarded([&] { return absl::StatusOr<int>(command.run()); });
  if (code.ok()) return *code;
  const CLI::Option* json = app.get_option_no_throw("--json");
  return Fail(code.status(), kExitRefused, json != nullptr && json->as<bool>());
}

}  // namespace

std::string VariableOf(std::string_view flag_name) {
  return "ONNXD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag_name, {{"-", "_"}}));
}

int RunCommandLine(std::span<const Command> commands, std::vector<std::string> arguments) {
  CLI::App app("onnxd serves ONNX models on CPUs.", "onnxd");
  for (const Command& command : commands) {
    if (!arguments.empty() && arguments.front() == command.name) {
      return Run(command, {arguments.begin() + 1, arguments.end()});
    }
    app.add_subcommand(command.name, command.summary);
  }
  app.set_version_flag("--version", "onnxd " + std::string(ServerVersion()));
  app.footer("`onnxd SUBCOMMAND --help` tells more.");
  if (const std::optional<int> code = Parse(app, std::move(arguments))) return *code;
  std::cerr << app.help();
  return kExitUsage;
}

}  // namespace onnxd
