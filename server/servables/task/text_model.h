// What a folder says about how its model takes text.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "server/processors/text/tokenizer.h"
#include "server/servables/task/task_folder.h"

namespace onnxd {

struct Prompt {
  std::string text;
  // Its tokens, with the special ones before it.
  int64_t tokens = 0;
};

struct TextModel {
  std::shared_ptr<const Tokenizer> tokenizer;
  // Whether the vocabulary marks the tokens that continue a word, as WordPiece does with "##".
  bool marks_subwords = false;
  int64_t max_tokens = 0;

  std::map<std::string, Prompt> prompts;
  Prompt default_prompt;

  int64_t pad_id = 0;
  int64_t first_position = 0;
  // False if the model has one token type, whatever the tokenizer gives to the second of a pair.
  bool has_token_types = true;
};

// Complete only if the folder is ok() afterwards.
TextModel ReadTextModel(TaskFolder& folder, TaskKind kind);

// Notes a folder that lacks a tokenizer.
bool RequireTokenizer(TaskFolder& folder);

}  // namespace onnxd
