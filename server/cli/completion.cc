#include "server/cli/completion.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/base/text.h"
#include "server/cli/client.h"

namespace onnxd {
namespace {

// The description of each candidate.
using Candidates = std::map<std::string, std::string>;

std::string ListCandidates(const Candidates& candidates, std::string_view prefix) {
  std::string text = "words\n";
  for (const auto& [word, description] : candidates) {
    // A server's names must not break the lines, or reach the terminal as control characters.
    if (word.starts_with(prefix) && Printable(word) == word) {
      absl::StrAppend(&text, word, "\t", Printable(description), "\n");
    }
  }
  return text;
}

std::vector<std::string> SpellingsOf(const Flag& flag) { return absl::StrSplit(flag.names, ','); }

bool IsPositional(const Flag& flag) { return !flag.names.starts_with('-'); }

template <typename Value>
bool HasTarget(const Flag& flag) {
  return std::holds_alternative<Value*>(flag.target) ||
         std::holds_alternative<Converted<Value>>(flag.target);
}

const Flag* FlagSpelled(std::span<const Flag> flags, std::string_view spelling) {
  for (const Flag& flag : flags) {
    if (std::ranges::count(SpellingsOf(flag), spelling) > 0) return &flag;
  }
  return nullptr;
}

// The flag of the positional argument with this index. A list takes all that are left.
const Flag* PositionalAt(std::span<const Flag> flags, int index) {
  for (const Flag& flag : flags) {
    if (!IsPositional(flag)) continue;
    if (index-- == 0 || HasTarget<std::vector<std::string>>(flag)) return &flag;
  }
  return nullptr;
}

// The words before the one that is being completed.
struct TypedWords {
  // By Flag::names. A switch has an empty value.
  std::map<std::string, std::string> values;
  int positionals = 0;
  // The flag that still needs its value, if the last word is one.
  const Flag* awaiting = nullptr;
};

TypedWords ReadTypedWords(std::span<const Flag> flags, std::span<const std::string> words) {
  TypedWords typed;
  for (const std::string& word : words) {
    if (typed.awaiting != nullptr) {
      typed.values[std::exchange(typed.awaiting, nullptr)->names] = word;
    } else if (!word.starts_with('-')) {
      ++typed.positionals;
    } else if (const size_t equals = word.find('=');
               const Flag* flag = FlagSpelled(flags, word.substr(0, equals))) {
      const bool has_value = equals != std::string::npos;
      typed.values[flag->names] = has_value ? word.substr(equals + 1) : "";
      if (!has_value && !HasTarget<bool>(*flag)) typed.awaiting = flag;
    }
  }
  return typed;
}

// The models of the server that the command would call, or none if it does not answer at once.
Candidates ServedModelNames(const TypedWords& typed) {
  ClientOptions options{.timeout_seconds = 1};
  for (const Flag& flag : WithClientFlags({}, options)) {
    const auto given = typed.values.find(flag.names);
    const char* value =
        given != typed.values.end() ? given->second.c_str() : std::getenv(flag.environment.c_str());
    if (value == nullptr) continue;
    if (auto* const* text = std::get_if<std::string*>(&flag.target)) **text = value;
    if (auto* const* on = std::get_if<bool*>(&flag.target)) **on = true;
  }
  const auto client = Client::Create(options, Privilege::kAdmin);
  v1::ListModelsResponse response;
  if (!client.ok() || !(*client)->Call(v1::ListModelsRequest(), response).ok()) return {};
  Candidates names;
  for (const v1::ModelVersion& model : response.models()) names.emplace(model.name(), "");
  return names;
}

std::string CompleteValue(std::span<const Flag> flags, const Flag* flag, const TypedWords& typed,
                          std::string_view prefix) {
  if (flag == nullptr) return ListCandidates({}, prefix);
  if (flag->value_name == "DIR") return "folders\n";
  if (flag->value_name == "FILE" || flag->names == "MODEL" || flag->names == "INPUT") {
    return "files\n";
  }
  if ((flag->names == "NAME" || flag->names == "--name") && FlagSpelled(flags, "--server")) {
    return ListCandidates(ServedModelNames(typed), prefix);
  }
  Candidates choices;
  if (HasTarget<bool>(*flag)) choices = {{"false", ""}, {"true", ""}};
  for (const std::string& choice : flag->choices) choices.emplace(choice, "");
  return ListCandidates(choices, prefix);
}

// The command's flags, and those that the parser adds.
std::vector<Flag> EveryFlagOf(const Command& command) {
  std::vector<Flag> flags = command.flags;
  flags.push_back({.names = "--help", .target = Converted<bool>{}, .help = "Print the help"});
  if (command.configurable) {
    flags.push_back({"--config", Converted<std::string>{}, "A TOML file of settings", "FILE"});
  }
  return flags;
}

std::string CompleteArgument(const Command& command, std::span<const std::string> before,
                             std::string_view word) {
  const std::vector<Flag> flags = EveryFlagOf(command);
  const TypedWords typed = ReadTypedWords(flags, before);
  if (typed.awaiting != nullptr) return CompleteValue(flags, typed.awaiting, typed, word);
  if (const size_t equals = word.find('='); word.starts_with("--") && equals != word.npos) {
    return CompleteValue(flags, FlagSpelled(flags, word.substr(0, equals)), typed,
                         word.substr(equals + 1));
  }
  const Flag* positional = PositionalAt(flags, typed.positionals);
  if (positional != nullptr && !word.starts_with('-')) {
    return CompleteValue(flags, positional, typed, word);
  }
  Candidates names;
  for (const Flag& flag : flags) {
    if (IsPositional(flag) || flag.group.empty()) continue;
    // One spelling for each flag: the first long one that fits.
    for (const std::string& spelling : SpellingsOf(flag)) {
      if (!spelling.starts_with("--") || !spelling.starts_with(word)) continue;
      names.emplace(spelling, flag.help);
      break;
    }
  }
  return ListCandidates(names, word);
}

}  // namespace

std::string Complete(std::span<const Command> commands, std::span<const std::string> words) {
  if (words.size() > 1) {
    const auto command = std::ranges::find(commands, words.front(), &Command::name);
    if (command == commands.end()) return ListCandidates({}, "");
    return CompleteArgument(*command, words.subspan(1, words.size() - 2), words.back());
  }
  const std::string word = words.empty() ? "" : words.front();
  if (word.starts_with('-')) {
    return ListCandidates({{"--help", "Print the help"}, {"--version", "Print the version"}}, word);
  }
  Candidates names;
  for (const Command& command : commands) names.emplace(command.name, command.summary);
  return ListCandidates(names, word);
}

}  // namespace onnxd
