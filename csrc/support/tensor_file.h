#pragma once

// The files of torch_knn/_storage.py, as far as they hold int32 and int64 tensors: safetensors,
// with a kind, a format, JSON content and a checksum in the metadata.

#include <filesystem>
#include <map>
#include <string>

#include "support/aten.h"

namespace torch_knn {

struct StoredTensor {
  at::Tensor values;  // Of at least one dimension, on any device.
  at::Tensor rows;    // If defined, only these rows are stored, and are never gathered whole.
};

struct TensorFile {
  std::string kind;
  int64_t format;
  std::string content;
  std::map<std::string, StoredTensor> tensors;

  // Goes piece by piece. If it fails, what was at `path` stays.
  void write(const std::filesystem::path& path) const;

  // With tensors on the CPU. An error says what is wrong with the file, but does not name it.
  static TensorFile read(const std::filesystem::path& path, std::string_view kind,
                         int64_t newest_format);
};

}  // namespace torch_knn
