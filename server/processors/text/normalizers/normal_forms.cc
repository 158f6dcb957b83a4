#include "server/processors/text/normalizers/normal_forms.h"

#include <utf8proc.h>

#include <algorithm>
#include <iterator>
#include <vector>

namespace onnxd::tokenizing {
namespace {

struct Character {
  char32_t code;
  int combining_class;
  // As Rewriter takes it.
  int change;
};

// Makes `first` the composite of the two, if there is one.
bool Compose(Character& first, const Character& second) {
  // No composite ends in a character below U+0300. U+11A7 is a vowel, which some versions of
  // utf8proc take for an empty final consonant.
  if (second.code < 0x300 || second.code == 0x11A7) return false;
  utf8proc_int32_t pair[] = {static_cast<utf8proc_int32_t>(first.code),
                             static_cast<utf8proc_int32_t>(second.code)};
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (utf8proc_normalize_utf32(pair, 2, options) != 1 || !HasNormalizationData(pair[0])) {
    return false;
  }
  first.code = pair[0];
  first.change += second.change - 1;
  return true;
}

// Takes decomposed characters, and holds each starter back until its marks are known.
class Sequencer {
 public:
  Sequencer(bool compose, AlignedView in, AlignedText& out)
      : compose_(compose), budget_(out.budget()), rewriter_(in, out) {}

  void Add(const Character& c) {
    if (c.combining_class == 0) {
      OrderMarks();
      const bool adjacent = held_.size() == 1 && held_[0].combining_class == 0;
      if (compose_ && adjacent && Compose(held_[0], c)) return;
      Write();
    }
    budget_.Push(held_, c);
  }

  void Finish() {
    OrderMarks();
    Write();
  }

 private:
  void OrderMarks() {
    if (held_.size() < 2) return;
    if (held_.size() > 2) std::ranges::stable_sort(held_, {}, &Character::combining_class);
    if (held_[0].combining_class > held_[1].combining_class) std::swap(held_[0], held_[1]);
    if (!compose_ || held_[0].combining_class != 0) return;
    size_t kept = 1;
    for (size_t i = 1; i < held_.size(); ++i) {
      const bool blocked = held_[kept - 1].combining_class >= held_[i].combining_class;
      if (blocked || !Compose(held_[0], held_[i])) held_[kept++] = held_[i];
    }
    held_.resize(kept);
  }

  void Write() {
    for (const Character& c : held_) rewriter_.Put(c.code, c.change);
    held_.clear();
  }

  bool compose_;
  WorkBudget& budget_;
  Rewriter rewriter_;
  std::vector<Character> held_;
};

}  // namespace

AlignedView NormalForm::operator()(AlignedView in, AlignedText& out) const {
  if (IsAscii(in.text)) return in;
  const auto options = static_cast<utf8proc_option_t>(
      compatibility ? UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT : UTF8PROC_DECOMPOSE | 0);
  Sequencer sequencer(compose, in, out);
  for (size_t at = 0; at < in.size() && out.budget().Spend(4);) {
    const char32_t c = NextChar(in.text, at);
    if (!HasNormalizationData(c)) {
      sequencer.Add({c, 0, 0});
      continue;
    }
    // The longest decomposition, U+FDFA's, has 18 characters.
    utf8proc_int32_t parts[18];
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(c, parts, std::ssize(parts), options, nullptr);
    for (int i = 0; i < std::min(count, std::ssize(parts)); ++i) {
      sequencer.Add({static_cast<char32_t>(parts[i]),
                     utf8proc_get_property(parts[i])->combining_class, i == 0 ? 0 : 1});
    }
  }
  sequencer.Finish();
  return out.view();
}

}  // namespace onnxd::tokenizing
