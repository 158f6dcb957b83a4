// The text job and its options, with a script in place of a decoder.
#include "server/servables/generation/text_job.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/servables/generation_parameters.h"
#include "server/store/used_files.h"

namespace onnxd {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

enum : int32_t { kBegin, kEnd, kA, kB, kC, kOpen, kClose, kSize };
using Ids = std::vector<int32_t>;

constexpr int64_t kContext = 8;
constexpr std::string_view kTokenizer = R"({
  "added_tokens": [{"content": "<s>", "special": true}, {"content": "</s>", "special": true}],
  "pre_tokenizer": {"type": "Metaspace", "replacement": "_"},
  "model": {"type": "WordLevel", "unk_token": "<s>",
            "vocab": {"<s>": 0, "</s>": 1, "_a": 2, "_b": 3, "_c": 4, "{": 5, "}": 6}},
  "decoder": {"type": "Metaspace", "replacement": "_"}})";

InferRequest Request(std::string_view options, const std::string& content = "a",
                     std::string_view input = kPromptInput) {
  InferRequest request;
  request.inputs.push_back({std::string(input), *Tensor::Scalar(content)});
  const JsonTree tree = *ParseJsonFile(std::string(options));
  for (const auto& [key, value] : *tree.root.As<JsonValue::Object>()) request.task.Set(key, value);
  return request;
}

InferRequest Chat() { return Request("{}", R"([{"role":"user","content":"b c"}])", "messages"); }

struct Reply {
  std::string error;
  Pass pass;
  // By output, one for each piece.
  std::map<std::string, std::vector<std::string>> pieces;
  TokenUsage usage;

  std::string text() const { return pieces.at("text_output").back(); }
  std::string reason() const { return pieces.at("finish_reason").back(); }
};

class TextJobTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(path_); }

  // Each file has a usual content. An empty one is left out.
  bool Load(std::map<std::string, std::string> files = {}, bool has_encoder = false) {
    files.try_emplace("tokenizer.json", kTokenizer);
    files.try_emplace("config.json", R"({"eos_token_id": 1, "bos_token_id": 0})");
    std::filesystem::remove_all(path_);
    std::filesystem::create_directories(path_);
    for (const auto& [name, content] : files) {
      if (!content.empty()) std::ofstream(path_ / name) << content;
    }
    UsedFiles used;
    const TaskFiles task_files({path_}, used);
    const TaskSettings settings;
    report_ = {};
    TaskFolder folder(task_files, "model.onnx", settings, report_);
    const DecoderInfo decoder = {
        .source = has_encoder ? DecoderInfo::Source::kTokens : DecoderInfo::Source::kNone,
        .vocabulary_size = kSize};
    jobs_ = MakeTextJobs({folder, decoder, {.max_text_bytes = 100}, kContext});
    return folder.ok();
  }

  // At each step the script's next token, or its last, has the logit 1 and the others 0.
  Reply Run(const InferRequest& request, const Ids& script = {kEnd}) const {
    Reply reply;
    reply.error = Run(request, script, reply).message();
    return reply;
  }

  std::string Findings() const {
    std::string all;
    for (const Finding& each : report_.findings) absl::StrAppend(&all, each.code, each.ToString());
    return all;
  }

  // The texts that 40 seeds give.
  std::set<std::string> Texts(std::string_view options) const {
    std::set<std::string> texts;
    for (int64_t seed = 0; seed < 40; ++seed) {
      InferRequest request = Request(options);
      request.task.Set("seed", Parameter(seed));
      texts.insert(Run(request, {kB}).text());
    }
    return texts;
  }

 private:
  absl::Status Run(const InferRequest& request, const Ids& script, Reply& reply) const {
    const auto keep = [&](const std::vector<InferOutput>& outputs) {
      for (const InferOutput& output : outputs) {
        reply.pieces[output.name].push_back(*output.tensor.data<std::string>());
      }
    };
    ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, jobs_->Start(request));
    ASSIGN_OR_RETURN(const std::optional<Pass> pass, job->NextPass({}));
    reply.pass = pass.value_or(Pass());
    for (size_t step = 0;; ++step) {
      std::vector<float> logits(kSize);
      logits[script[std::min(step, script.size() - 1)]] = 1;
      ASSIGN_OR_RETURN(const std::span<const int32_t> next, job->Advance(logits));
      if (next.empty()) break;
      if (request.task.generation.stream) keep(*job->TakePiece());
    }
    EXPECT_FALSE(job->NextPass({})->has_value());
    ASSIGN_OR_RETURN(const InferResult result, job->Finish());
    keep(result.outputs);
    reply.usage = result.usage;
    return absl::OkStatus();
  }

  Path path_ = Path(testing::TempDir()) / absl::StrCat("text-job-", getpid());
  Report report_;
  std::shared_ptr<const JobFactory> jobs_;
};

TEST_F(TextJobTest, EndsAtTheEndTokenWhichItCounts) {
  ASSERT_TRUE(Load());
  const Reply reply = Run(Request("{}", "a b"), {kC, kBegin, kA, kEnd});
  EXPECT_THAT(reply.pass.prompt, ElementsAre(kA, kB));
  EXPECT_EQ(reply.text(), " c a");
  EXPECT_EQ(reply.reason(), "stop");
  EXPECT_EQ(reply.usage.tokens, 2);
  EXPECT_EQ(reply.usage.generated_tokens, 4);
  EXPECT_FALSE(reply.pieces.contains("logprobs"));
}

TEST_F(TextJobTest, EndsAtMaxTokensOrWhenTheContextIsFull) {
  ASSERT_TRUE(Load());
  const std::map<std::string, int64_t> counts = {{R"({"max_tokens": 2})", 2},
                                                 {R"({"max_completion_tokens": 3})", 3},
                                                 {R"({"max_new_tokens": 1e30})", 7},
                                                 {R"({"max_tokens": null})", 7}};
  for (const auto& [options, count] : counts) {
    const Reply reply = Run(Request(options), {kA});
    EXPECT_EQ(reply.usage.generated_tokens, count) << options;
    EXPECT_EQ(reply.pass.max_length, 1 + count);
    EXPECT_EQ(reply.reason(), "length");
  }
  EXPECT_EQ(Run(Request(R"({"ignore_eos": true})")).usage.generated_tokens, 7);
}

TEST_F(TextJobTest, ChecksThePrompt) {
  ASSERT_TRUE(Load());
  EXPECT_EQ(Run(Request("{}", "a a a a a a a")).error, "");
  EXPECT_THAT(Run(Request("{}", "a a a a a a a a")).error,
              AllOf(HasSubstr("has 8 tokens"), HasSubstr("length is 8")));
  EXPECT_THAT(Run(Request("{}", std::string(101, 'a'))).error, HasSubstr("--max-text-bytes"));
  EXPECT_THAT(Run(Request("{}", "\xFF")).error, HasSubstr("UTF-8"));
  EXPECT_THAT(Run(Request("{}", "a", "image")).error, HasSubstr("no input \"image\""));
  EXPECT_THAT(Run(Request("{}", "")).pass.prompt, ElementsAre(kBegin));
  ASSERT_TRUE(Load({{"config.json", "{}"}}));
  EXPECT_THAT(Run(Request("{}", "")).error, HasSubstr("no tokens"));
}

TEST_F(TextJobTest, TakesIdsOfItsVocabulary) {
  ASSERT_TRUE(Load());
  const auto run = [&](const Ids& ids) {
    InferRequest request = Request("{}", {reinterpret_cast<const char*>(ids.data()), 8});
    request.task.texts_are_ids = true;
    return Run(request);
  };
  EXPECT_THAT(run({kC, kBegin}).pass.prompt, ElementsAre(kC, kBegin));
  EXPECT_THAT(run({kC, kSize}).error, HasSubstr("token id 7"));
  EXPECT_THAT(run({-1, kC}).error, HasSubstr("token id -1"));
}

TEST_F(TextJobTest, StreamsWhatCannotStartAStopString) {
  ASSERT_TRUE(Load());
  const Reply reply = Run(Request(R"({"stream": true, "stop": ["b c", ""]})"), {kB, kA, kB, kC});
  EXPECT_THAT(reply.pieces.at("text_output"), ElementsAre(" ", "b a", " ", ""));
  EXPECT_THAT(reply.pieces.at("finish_reason"), ElementsAre("stop"));
}

TEST_F(TextJobTest, LogprobsAreThoseOfTheRawLogits) {
  ASSERT_TRUE(Load());
  const Reply reply =
      Run(Request(R"({"top_logprobs": 2, "logprobs": true, "repetition_penalty": 2})"), {kA, kEnd});
  const JsonTree tree = *ParseJsonFile(reply.pieces.at("logprobs").back());
  const JsonValue::Array& entries = *tree.root.As<JsonValue::Array>();
  ASSERT_EQ(entries.size(), 1);
  const double total = std::log(std::exp(1.0) + (kSize - 1));
  EXPECT_EQ(*entries[0].Get<std::string>("token", ""), " a");
  EXPECT_NEAR(*entries[0].GetNumber("logprob", 0), 1 - total, 1e-5);
  const JsonValue::Array& top = **entries[0].Required<JsonValue::Array>("top_logprobs");
  ASSERT_EQ(top.size(), 2);
  EXPECT_NEAR(*top[1].GetNumber("logprob", 0), -total, 1e-5);
  EXPECT_THAT(reply.pieces.at("logprobs").back(), HasSubstr(R"("bytes":[32,97])"));
}

TEST_F(TextJobTest, JsonModeOverrulesTheModelUntilTheObjectCloses) {
  ASSERT_TRUE(Load());
  const Reply reply = Run(Request(R"({"response_format": {"type": "json_object"}})"), {kEnd});
  EXPECT_EQ(reply.text(), "{}");
  EXPECT_EQ(reply.reason(), "stop");
}

TEST_F(TextJobTest, FindsTheTemplateWhereverItIsSaved) {
  const std::string source = "{{ bos_token }}{{ messages[0].content }}";
  const std::string config = R"({"bos_token": {"content": "<s>"}, "chat_template": )";
  const std::vector<std::map<std::string, std::string>> folders = {
      {{"tokenizer_config.json", absl::StrCat(config, "\"", source, "\"}")}},
      {{"tokenizer_config.json",
        absl::StrCat(config, R"([{"name": "tools", "template": "a"},)",
                     R"({"name": "default", "template": ")", source, "\"}]}")}},
      {{"tokenizer_config.json", config + "\"a\"}"},
       {"chat_template.jinja", absl::StrCat("\xEF\xBB\xBF", source, "\r\n")}},
      {{"special_tokens_map.json", R"({"bos_token": "<s>"})"}, {"chat_template.jinja", source}},
  };
  for (const auto& files : folders) {
    ASSERT_TRUE(Load(files));
    const Reply reply = Run(Chat(), {kA, kEnd});
    EXPECT_THAT(reply.pass.prompt, ElementsAre(kBegin, kB, kC));
    EXPECT_EQ(reply.text(), "a");
    EXPECT_EQ(Findings(), "");
  }
}

TEST_F(TextJobTest, WithoutAUsableTemplateOnlyChatIsRefused) {
  ASSERT_TRUE(Load());
  EXPECT_THAT(Run(Chat()).error,
              AllOf(HasSubstr("no chat template"), HasSubstr("/v1/completions")));
  for (const std::string source : {"{{ 1 | oddity }}", "{{ nothing.oddity }}"}) {
    ASSERT_TRUE(Load({{"chat_template.jinja", source}}));
    EXPECT_THAT(Findings(), AllOf(HasSubstr("chat-template-unusable"), HasSubstr("oddity")));
    EXPECT_THAT(Run(Chat()).error, HasSubstr("oddity"));
    EXPECT_EQ(Run(Request("{}")).error, "");
  }
}

TEST_F(TextJobTest, EndTokensComeFromTheFirstFileThatHasThem) {
  const Ids script = {kA, kB, kC, kEnd};
  const std::string genai = R"({"model": {"eos_token_id": [99, 4]}})";
  ASSERT_TRUE(Load({{"genai_config.json", genai}}));
  EXPECT_EQ(Run(Request("{}"), script).text(), " a b");
  ASSERT_TRUE(
      Load({{"genai_config.json", genai}, {"generation_config.json", R"({"eos_token_id": 3})"}}));
  EXPECT_EQ(Run(Request("{}"), script).text(), " a");
  ASSERT_TRUE(Load({{"config.json", ""}, {"tokenizer_config.json", R"({"eos_token": "</s>"})"}}));
  EXPECT_EQ(Run(Request("{}"), script).reason(), "stop");
}

TEST_F(TextJobTest, SamplesOnlyIfTheRequestOrTheConfigSaysSo) {
  ASSERT_TRUE(Load({{"generation_config.json", R"({"temperature": 0.9})"}}));
  EXPECT_EQ(Texts("{}").size(), 1);
  EXPECT_GT(Texts(R"({"temperature": 1})").size(), 10);
  EXPECT_EQ(Texts(R"({"temperature": 1})"), Texts(R"({"do_sample": true})"));
  EXPECT_EQ(Texts(R"({"do_sample": false, "temperature": 1})").size(), 1);
  ASSERT_TRUE(Load({{"generation_config.json", R"({"do_sample": true, "top_k": 1})"}}));
  EXPECT_EQ(Texts("{}").size(), 1);
  EXPECT_GT(Texts(R"({"top_k": -1})").size(), 10);
  ASSERT_TRUE(Load({{"genai_config.json", R"({"search": {"do_sample": false, "top_k": 1}})"}}));
  EXPECT_GT(Texts(R"({"temperature": 1})").size(), 10);
}

TEST_F(TextJobTest, AnEncoderTakesThePrompt) {
  const std::string config =
      R"({"decoder_start_token_id": 1, "forced_bos_token_id": 0, "suppress_tokens": [0, 1, 3],
          "num_beams": 4})";
  ASSERT_TRUE(Load({{"generation_config.json", config}}, /*has_encoder=*/true));
  EXPECT_THAT(Findings(), HasSubstr("num_beams"));
  const Reply reply = Run(Request("{}", "c c c c c c c b"), {kB, kC});
  EXPECT_THAT(reply.pass.prompt, ElementsAre(kEnd, kBegin));
  EXPECT_EQ(reply.pass.source.dim(1), 8);
  EXPECT_EQ(reply.pass.source.values<int64_t>().back(), kB);
  EXPECT_EQ(reply.text(), "a c c c c c");
}

TEST_F(TextJobTest, NamesEveryFileAtFault) {
  EXPECT_FALSE(Load({{"tokenizer.json", ""}}));
  EXPECT_FALSE(Load({{"config.json", "{}"}}, /*has_encoder=*/true));
  EXPECT_THAT(Findings(), HasSubstr("decoder_start_token_id"));
  EXPECT_FALSE(Load({{"config.json", R"({"eos_token_id": "</s>"})"},
                     {"generation_config.json", R"({"top_p": 7})"}}));
  EXPECT_THAT(Findings(), AllOf(HasSubstr("eos_token_id"), HasSubstr("top_p")));
}

TEST(GenerationParameters, WrongValuesAndWhatIsLackingAreRefusedByName) {
  const JsonTree wrong = *ParseJsonFile(R"([
      {"temperature": -1}, {"temperature": NaN}, {"temperature": "hot"}, {"top_p": 1.5},
      {"top_k": -2}, {"max_tokens": 0}, {"max_tokens": 1.5}, {"max_tokens": [1]},
      {"repetition_penalty": 0}, {"presence_penalty": 3}, {"seed": 0.5}, {"stream": 1},
      {"top_logprobs": 21}, {"stop": [1]}, {"stop": 1},
      {"stop": ["a","b","c","d","e","f","g","h","i","j","k","l","m","n","o","p","q"]},
      {"response_format": {"type": "json_schema"}}, {"response_format": {}}, {"n": 2},
      {"best_of": 3}, {"tools": [{"type": "function"}]}, {"tool_choice": "required"},
      {"logit_bias": {"5": 1}}, {"echo": true}, {"suffix": "x"}, {"min_tokens": 4},
      {"sampling_parameters": "{"}])");
  for (const JsonValue& parameters : *wrong.root.As<JsonValue::Array>()) {
    const auto& [key, value] = parameters.As<JsonValue::Object>()->front();
    TaskOptions options;
    EXPECT_TRUE(options.Set(key, value));
    EXPECT_TRUE(absl::IsInvalidArgument(options.malformed)) << key;
    EXPECT_THAT(options.malformed.message(), HasSubstr(key));
  }
}

TEST(GenerationParameters, NeutralValuesAndNullsPass) {
  const InferRequest request = Request(R"({
      "n": 1, "best_of": null, "tools": [], "tool_choice": "none", "logit_bias": {}, "echo": false,
      "suffix": "", "modalities": ["text"], "user": "Ann", "temperature": null, "stop": null,
      "logprobs": false, "top_logprobs": 0, "seed": -1, "prompt": [1, 2]})");
  EXPECT_TRUE(request.task.malformed.ok()) << request.task.malformed;
  const GenerationOptions& options = request.task.generation;
  EXPECT_FALSE(options.temperature || options.logprobs || options.seed);
  EXPECT_THAT(options.stop, IsEmpty());
}

TEST(GenerationParameters, AStringMayHoldANumberOrAList) {
  TaskOptions options;
  options.Set("stop", Parameter(std::string_view(R"(["a", "b"])")));
  options.Set("stop", Parameter(std::string_view("[\"")));
  options.Set("temperature", Parameter(std::string_view("0.25")));
  options.Set("response_format", Parameter(std::string_view(R"({"type": "json_object"})")));
  EXPECT_THAT(options.generation.stop, ElementsAre("a", "b", "[\""));
  EXPECT_EQ(options.generation.temperature, 0.25);
  EXPECT_TRUE(options.generation.json_object);
}

TEST(GenerationParameters, TheirErrorsDoNotHideThoseOfOtherTasks) {
  EXPECT_TRUE(IsGenerationError(Request(R"({"top_k": "all"})").task.malformed));
  const absl::Status both = Request(R"({"n": 2, "truncate": 5, "echo": true})").task.malformed;
  EXPECT_FALSE(IsGenerationError(both));
  EXPECT_THAT(both.message(), HasSubstr("truncate"));
}

TEST(GenerationParameters, TritonsInputsSetThemToo) {
  InferRequest request = Request("{}", R"({"max_tokens": 5, "stop": "x"})", "sampling_parameters");
  request.inputs.push_back({"stream", *Tensor::Scalar(true)});
  ASSERT_TRUE(ApplyOptionInputs(request).ok());
  EXPECT_TRUE(request.inputs.empty());
  EXPECT_TRUE(request.task.generation.stream);
  EXPECT_EQ(request.task.generation.max_tokens, 5);
  EXPECT_THAT(request.task.generation.stop, ElementsAre("x"));
  request = Request("{}", "true", "stream");
  EXPECT_THAT(ApplyOptionInputs(request).message(), HasSubstr("BOOL"));
}

}  // namespace
}  // namespace onnxd
