#pragma once

#include <filesystem>
#include <string_view>

namespace torch_knn {

// Replaces a file whole, or not at all. The draft lies beside it, and has its permissions.
class DraftFile {
 public:
  explicit DraftFile(const std::filesystem::path& path);

  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  ~DraftFile();

  void write(std::string_view bytes);

  // Puts the draft in the file's place. Without this call, it is deleted.
  void commit();

 private:
  void check(bool has_succeeded) const;

  std::filesystem::path target_;
  std::filesystem::path draft_;
  int descriptor_ = -1;
};

}  // namespace torch_knn
