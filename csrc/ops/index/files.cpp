// Indexes in the files that torch_knn/index/files.py writes and reads too.

#include <torch_knn/indexes.h>

#include "ops/index/graph/index.h"
#include "ops/index/ivf/index.h"
#include "ops/index/value.h"
#include "support/dispatch.h"
#include "support/json.h"
#include "support/tensor_file.h"

namespace torch_knn {
namespace {

using Path = std::filesystem::path;

constexpr std::string_view kKind = "torch_knn index";

std::string name_in_file(std::string_view part) { return c10::str("/tensors/", part); }

// `settings` are the members of a JSON object.
TensorFile file_of(const IndexModule& index, const std::string& settings, IndexParts parts,
                   const Tensors& tensors) {
  TensorFile file = {std::string(kKind), kIndexFormat, {}, {}};
  std::string names;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string name = name_in_file(parts[i].name);
    names +=
        c10::str(i > 0 ? ", " : "", Json::quote(parts[i].name), R"(: {"tensor": ")", name, R"("})");
    file.tensors[name] = {tensors[i], {}};
  }
  file.content =
      c10::str(R"({"dict": {"class": )", Json::quote(index.name()), R"(, "settings": {"dict": {)",
               settings, R"(}}, "tensors": {"dict": {)", names, "}}}}");
  return file;
}

std::string common_settings(const IndexModule& index, const std::string& metric) {
  return c10::str(R"("dim": )", value_of(index.tensors())[1].size(1), R"(, "metric": )",
                  Json::quote(metric));
}

}  // namespace

// The index classes' friend.
struct IndexFile {
  static void save(const IVFIndex& index, const Path& path) {
    const Tensors value = value_of(index.tensors());
    const Tensors compacted = call_operator<"ivf_compact", Tensors>(
        value, index.metric_, index.storage_, /*copy_codes=*/false);
    const std::string settings =
        common_settings(index, index.metric_) + R"(, "storage": )" + Json::quote(index.storage_);
    TensorFile file = file_of(index, settings, ivf::kParts, compacted);
    StoredTensor& codes = file.tensors.at(name_in_file("codes"));
    codes = {ivf::Index::from(value, index.metric_, index.storage_).codes, codes.values.flatten()};
    file.write(path);
  }

  static void save(const GraphIndex& index, const Path& path) {
    file_of(index, common_settings(index, index.metric_), graph::kParts, value_of(index.tensors()))
        .write(path);
  }

  // `make` gives an empty index from the file's settings.
  template <class Make>
  static auto load(const Path& path, at::Device device, std::string_view class_name,
                   IndexParts parts, const Make& make) {
    decltype(make(Json())) index;
    try {
      const TensorFile file = TensorFile::read(path, kKind, kIndexFormat);
      const Json whole = Json::parse(file.content);
      const Json& content = whole["dict"];
      TORCH_CHECK(content["class"].text() == class_name, "it must hold class ", class_name,
                  ", got ", content["class"].text());
      Tensors given;
      for (const IndexPart& part : parts) {
        const auto found =
            file.tensors.find(content["tensors"]["dict"][part.name]["tensor"].text());
        TORCH_CHECK(found != file.tensors.end(), "it lacks the tensor ", part.name);
        given.push_back(found->second.values);
      }
      index = make(content["settings"]["dict"]);
      IndexModule& module = *index;
      module.adopt(module.restored(given));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "cannot load ", path.string(), ": ", error.msg());
    }
    index->to(device);
    return index;
  }
};

void save_index(const IVFIndex& index, const Path& path) { IndexFile::save(index, path); }

void save_index(const GraphIndex& index, const Path& path) { IndexFile::save(index, path); }

template <>
std::shared_ptr<IVFIndex> load_index(const Path& path, at::Device device) {
  return IndexFile::load(path, device, "IVFIndex", ivf::kParts, [](const Json& settings) {
    return std::make_shared<IVFIndex>(settings["dim"].integer(), settings["metric"].text(),
                                      settings["storage"].text());
  });
}

template <>
std::shared_ptr<GraphIndex> load_index(const Path& path, at::Device device) {
  return IndexFile::load(path, device, "GraphIndex", graph::kParts, [](const Json& settings) {
    return std::make_shared<GraphIndex>(settings["dim"].integer(), settings["metric"].text());
  });
}

}  // namespace torch_knn
