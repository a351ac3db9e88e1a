#include "support/json.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <charconv>

namespace torch_knn {

class Json::Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Json whole() {
    Json result = value(0);
    skip_spaces();
    TORCH_CHECK(rest_.empty(), "its JSON goes on after the end");
    return result;
  }

 private:
  static constexpr int kMaxDepth = 32;

  Json value(int depth) {
    TORCH_CHECK(depth < kMaxDepth, "its JSON is nested too deeply");
    Json result;
    if (take('"')) {
      result.is_string_ = true;
      result.token_ = rest_of_string();
    } else if (const bool is_object = take('{'); is_object || take('[')) {
      while (!take(is_object ? '}' : ']')) {
        if (!result.items_.empty()) expect(',');
        if (is_object) {
          expect('"');
          result.keys_.push_back(rest_of_string());
          expect(':');
        }
        result.items_.push_back(value(depth + 1));
      }
    } else {
      result.token_ = rest_.substr(0, rest_.find_first_of(",]} \t\r\n"));
      TORCH_CHECK(!result.token_.empty(), "its JSON lacks a value");
      rest_.remove_prefix(result.token_.size());
    }
    return result;
  }

  std::string rest_of_string() {
    std::string text;
    for (char letter = next(); letter != '"'; letter = next()) {
      if (letter == '\\') {
        letter = next();
        TORCH_CHECK(letter == '"' || letter == '\\' || letter == '/',
                    "its JSON has text that no index holds");
      }
      text += letter;
    }
    return text;
  }

  char next() {
    TORCH_CHECK(!rest_.empty(), "its JSON is cut short");
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    return letter;
  }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool take(char mark) {
    skip_spaces();
    const bool is_next = rest_.starts_with(mark);
    if (is_next) rest_.remove_prefix(1);
    return is_next;
  }

  void expect(char mark) { TORCH_CHECK(take(mark), "its JSON lacks a ", mark); }

  std::string_view rest_;
};

Json Json::parse(std::string_view text) { return Parser(text).whole(); }

std::string Json::quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
  }
  return quoted + '"';
}

const std::string& Json::text() const {
  TORCH_CHECK(is_string_, "its JSON lacks a string");
  return token_;
}

int64_t Json::integer() const {
  int64_t number = 0;
  const char* end = token_.data() + token_.size();
  const std::from_chars_result read = std::from_chars(token_.data(), end, number);
  TORCH_CHECK(read.ec == std::errc() && read.ptr == end, "it has '", token_, "' for an integer");
  return number;
}

const Json& Json::operator[](std::string_view key) const {
  const auto found = std::ranges::find(keys_, key);
  TORCH_CHECK(found != keys_.end(), "it lacks '", key, "'");
  return items_[found - keys_.begin()];
}

}  // namespace torch_knn
