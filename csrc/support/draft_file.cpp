#include "support/draft_file.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

namespace torch_knn {

DraftFile::DraftFile(const std::filesystem::path& path) {
  // Through a link, the file that it points to is replaced.
  std::error_code error;
  target_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  TORCH_CHECK(!error, "cannot save ", path.string(), ": ", error.message());
  std::random_device random;
  draft_ = target_.parent_path() / c10::str(".torch_knn-", random(), "-", random());

  struct stat before = {};
  const bool replaces = stat(target_.c_str(), &before) == 0;
  descriptor_ =
      open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666);
  check(descriptor_ >= 0);
  if (!replaces) return;
  // Only root may give a file away, and only a member may give it to a group.
  std::ignore = fchown(descriptor_, static_cast<uid_t>(-1), before.st_gid);
  std::ignore = fchown(descriptor_, before.st_uid, static_cast<gid_t>(-1));
  fchmod(descriptor_, before.st_mode & ALLPERMS);
}

DraftFile::~DraftFile() {
  close(descriptor_);
  unlink(draft_.c_str());
}

void DraftFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void DraftFile::commit() {
  check(fsync(descriptor_) == 0 && rename(draft_.c_str(), target_.c_str()) == 0);
  // Until the folder is synced, a power cut can undo the renaming. Not every folder can be.
  const int folder = open(target_.parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

void DraftFile::check(bool has_succeeded) const {
  const int cause = errno;
  TORCH_CHECK(has_succeeded, "cannot save ", target_.string(), ": ", c10::utils::str_error(cause));
}

}  // namespace torch_knn
