#pragma once

// As much of JSON as our files' headers use. LibTorch exports no parser.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torch_knn {

// A parsed value. Asking it for what it does not hold throws c10::Error.
class Json {
 public:
  static Json parse(std::string_view text);

  // The text as a JSON string. It must hold no control characters.
  static std::string quote(std::string_view text);

  const std::string& text() const;
  int64_t integer() const;

  // An array's elements, or an object's values in the order of its keys.
  const std::vector<Json>& items() const { return items_; }
  const std::vector<std::string>& keys() const { return keys_; }

  const Json& operator[](std::string_view key) const;

 private:
  class Parser;

  bool is_string_ = false;
  std::string token_;  // A string's content, or a number or literal as it was written.
  std::vector<std::string> keys_;
  std::vector<Json> items_;
};

}  // namespace torch_knn
