// The shells' scripts. They know no subcommand or flag, and ask the program at each Tab, so a saved
// script stays right after an upgrade. completion.h describes the answers.
#include <memory>

#include "server/cli/commands/commands.h"
#include "server/cli/output.h"

namespace onnxd {
namespace {

constexpr std::string_view kBashScript = R"script(_onnxd() {
  local rest=${COMP_LINE:0:COMP_POINT} word words=() answer
  # Bash splits words at = and : too, so join the pieces that have no space between them.
  for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    [[ $rest == [[:space:]]* || ${#words[@]} == 0 ]] && words+=("")
    rest=${rest#"${rest%%[![:space:]]*}"}
    words[-1]+=${rest:0:${#word}}
    rest=${rest:${#word}}
  done
  words=("${words[@]//[\"\'\\]/}")
  words=("${words[@]/#\~\//"$HOME"/}")
  mapfile -t answer < <("${words[0]}" __complete "${words[@]:1}" 2>/dev/null)
  COMPREPLY=()
  case ${answer[0]-} in
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
  esac
  for word in "${answer[@]:1}"; do
    printf -v word %q "${word%%$'\t'*}"
    COMPREPLY+=("$word")
  done
}
complete -F _onnxd onnxd)script";

constexpr std::string_view kZshScript = R"script(#compdef onnxd
_onnxd() {
  local -a typed answer
  typed=("${(@Q)words[1,CURRENT-1]}" "${(Q)PREFIX}")
  typed=("${(@)typed/#\~\//$HOME/}")
  answer=(${(f)"$($typed[1] __complete "${(@)typed[2,-1]}" 2>/dev/null)"})
  compset -P 1 '--*='
  case $answer[1] in
    files) _files ;;
    folders) _files -/ ;;
    words)
      shift answer
      answer=("${(@)answer//\\/\\\\}")
      answer=("${(@)answer//:/\\:}")
      answer=("${(@)answer%$'\t'}")
      answer=("${(@)answer/$'\t'/:}")
      _describe onnxd answer ;;
  esac
}
# As a file in fpath, this script is the function's body.
if [[ $funcstack[1] == _onnxd ]]; then _onnxd "$@"; else compdef _onnxd onnxd; fi)script";

constexpr std::string_view kFishScript = R"script(function __onnxd_complete
    set -l typed (commandline -opc | string replace -r '^~/' "$HOME/")
    set -l word (commandline -ct)
    set -l flag (string match -r -- '^--[^=]*=' "$word")
    set -l value (string replace -r -- '^--[^=]*=' '' "$word")
    set -l answer ($typed[1] __complete $typed[2..-1] "$word" 2>/dev/null)
    switch "$answer[1]"
        case files
            set answer (__fish_complete_path "$value")
        case folders
            set answer (__fish_complete_directories "$value")
        case words
            set -e answer[1]
    end
    string join \n -- "$flag"$answer
end
complete -c onnxd -f -a '(__onnxd_complete)')script";

}  // namespace

Command CompletionCommand() {
  const auto script = std::make_shared<std::string_view>();
  Flag shell = ChoiceFlag("SHELL", *script, "The shell",
                          {{"bash", kBashScript}, {"zsh", kZshScript}, {"fish", kFishScript}});
  shell.required = true;
  return {.name = "completion",
          .summary = "Print the script that lets a shell complete onnxd's commands.",
          .details = R"help(Add one of these lines to the shell's start-up file:
  eval "$(onnxd completion bash)"    # ~/.bashrc
  eval "$(onnxd completion zsh)"     # ~/.zshrc, after compinit
  onnxd completion fish | source     # ~/.config/fish/config.fish)help",
          .flags = {shell},
          .run = [script] {
            PrintLine(*script);
            return 0;
          }};
}

}  // namespace onnxd
