#include "support/search_path.h"

#include <c10/util/Exception.h>
#include <torch_knn/diagnostics.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

namespace torch_knn {
namespace {

constexpr std::array<std::string_view, 13> kNames = {
    "auto",   "direct", "filter", "spatial", "mma",       "wgmma", "sweep",
    "stream", "matrix", "skip",   "ivf",     "nndescent", "index"};

thread_local std::optional<SearchPath> forced;
thread_local diagnostics::SearchRecord latest;

}  // namespace

std::string name_of(SearchPath path) { return std::string(kNames.at(static_cast<size_t>(path))); }

SearchPath forced_path() { return forced.value_or(SearchPath::Auto); }

bool is_recording_searches() { return forced.has_value(); }

void record_search(SearchPath path, int64_t redone_queries, double skipped_share) {
  if (forced) latest = {name_of(path), redone_queries, skipped_share};
}

std::string diagnostics::force_path(const std::string& path) {
  const auto* found = std::ranges::find(kNames, path);
  TORCH_CHECK(path.empty() || found - kNames.begin() <= static_cast<int>(SearchPath::Skip),
              "path must be one of auto, direct, filter, mma, wgmma, spatial, sweep, stream, "
              "matrix, skip, got '",
              path, "'");
  std::string previous = forced ? name_of(*forced) : "";
  forced.reset();
  if (!path.empty()) forced = static_cast<SearchPath>(found - kNames.begin());
  return previous;
}

diagnostics::SearchRecord diagnostics::last_search() { return latest; }

}  // namespace torch_knn
