#include "server/sources/s3/replies.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "server/sources/s3/runtime.h"
#include "server/sources/url.h"

namespace onnxd::s3 {
namespace {

// The texts of an element's children by their names, and the same for each <Contents> child.
struct Element {
  std::map<std::string, std::string> texts;
  std::vector<Element> contents;
};

int ReadChild(aws_xml_node* node, void* parent) {
  Element& element = *static_cast<Element*>(parent);
  const std::string name(View(aws_xml_node_get_name(node)));
  if (name == "Contents") {
    return aws_xml_node_traverse(node, ReadChild, &element.contents.emplace_back());
  }
  aws_byte_cursor escaped{};
  if (aws_xml_node_as_body(node, &escaped) != AWS_OP_SUCCESS) return AWS_OP_ERR;
  aws_byte_buf text{};
  aws_byte_buf_init(&text, aws_default_allocator(), escaped.len + 1);
  const int result = aws_byte_buf_append_unescaped_xml(aws_default_allocator(), escaped, &text);
  element.texts[name] = View(aws_byte_cursor_from_buf(&text));
  aws_byte_buf_clean_up(&text);
  return result;
}

std::optional<Element> ParseDocument(std::string_view xml) {
  Element root;
  const aws_xml_parser_options options{.doc = Cursor(xml),
                                       .on_root_encountered =
                                           [](aws_xml_node* node, void* into) {
                                             return aws_xml_node_traverse(node, ReadChild, into);
                                           },
                                       .user_data = &root};
  if (xml.empty() || aws_xml_parse(aws_default_allocator(), &options) != AWS_OP_SUCCESS) {
    return std::nullopt;
  }
  return root;
}

}  // namespace

absl::StatusOr<ListingPage> ParseListingPage(std::string_view xml) {
  absl::Status malformed = absl::UnavailableError("the reply is not a whole S3 listing");
  std::optional<Element> root = ParseDocument(xml);
  if (!root || !absl::StripAsciiWhitespace(xml).ends_with("</ListBucketResult>")) return malformed;
  ListingPage page;
  if (root->texts["IsTruncated"] != "false") {
    page.next_token = root->texts["NextContinuationToken"];
    if (page.next_token.empty()) return malformed;
  }
  const bool is_encoded = root->texts["EncodingType"] == "url";
  for (Element& entry : root->contents) {
    std::string key = entry.texts["Key"];
    if (is_encoded) key = PercentDecode(absl::StrReplaceAll(key, {{"+", " "}}));
    Object object{.etag = entry.texts["ETag"]};
    if (key.empty() || !absl::SimpleAtoi(entry.texts["Size"], &object.bytes) || object.bytes < 0 ||
        !std::ranges::all_of(object.etag, absl::ascii_isgraph)) {
      return malformed;
    }
    page.objects[key] = std::move(object);
  }
  return page;
}

std::string ParseErrorCode(std::string_view xml) {
  constexpr size_t kMaxBytes = 64;
  std::string code = ParseDocument(xml).value_or(Element{}).texts["Code"];
  return code.size() <= kMaxBytes && std::ranges::all_of(code, absl::ascii_isalnum) ? code : "";
}

}  // namespace onnxd::s3
