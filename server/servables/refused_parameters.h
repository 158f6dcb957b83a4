// The parameters of other servers' generation that onnxd lacks, and that it would be harmful to
// ignore.
#pragma once

#include <array>
#include <string_view>

namespace onnxd {

// It is accepted only if it is empty, or has a neutral value, which asks for what happens anyway.
struct RefusedParameter {
  std::string_view key;
  std::array<std::string_view, 2> neutral;
};

inline constexpr auto kRefusedParameters = std::to_array<RefusedParameter>({
    // More than one sequence.
    {"n", {"1"}},
    {"best_of", {"1"}},
    {"num_return_sequences", {"1"}},
    {"num_beams", {"1"}},
    {"beam_width", {"1"}},
    {"use_beam_search", {"false"}},
    // Tools, and other media.
    {"tools"},
    {"functions"},
    {"tool_choice", {"none", "auto"}},
    {"function_call", {"none", "auto"}},
    {"web_search_options"},
    {"modalities", {"text"}},
    // Other constraints on the tokens.
    {"json_schema"},
    {"grammar"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
    {"structured_outputs"},
    {"logit_bias"},
    {"allowed_token_ids"},
    {"bad_words"},
    {"stop_token_ids"},
    {"min_tokens", {"0"}},
    {"min_new_tokens", {"0"}},
    {"no_repeat_ngram_size", {"0"}},
    {"typical_p", {"1"}},
    // Another prompt.
    {"suffix"},
    {"chat_template"},
    {"chat_template_kwargs"},
    {"add_generation_prompt", {"true"}},
    {"continue_final_message", {"false"}},
    {"truncate_prompt_tokens"},
    // Another reply.
    {"echo", {"false"}},
    {"return_full_text", {"false"}},
    {"exclude_input_in_output", {"true"}},
    {"include_stop_str_in_output", {"false"}},
    {"skip_special_tokens", {"true"}},
    {"prompt_logprobs"},
});

}  // namespace onnxd
