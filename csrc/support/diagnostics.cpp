#include "support/diagnostics.h"

#include <torch_knn/diagnostics.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <string_view>

#include "kernels/common/distance/row_forms.h"
#include "support/checks.h"
#include "support/cuda_context.h"
#include "tuning/exact_paths.h"

namespace torch_knn {
namespace {

constexpr std::array<std::string_view, 17> kNames = {
    "auto", "direct", "filter",  "spatial", "mma",  "wgmma", "sweep",     "stream", "matrix",
    "int8", "fused",  "nearest", "pruned",  "skip", "ivf",   "nndescent", "index"};

thread_local std::optional<SearchPath> forced;
thread_local diagnostics::SearchRecord latest;

std::atomic<const tuning::DeviceProfile*> posed_card = nullptr;

const tuning::DeviceProfile& card_named(const std::string& name) {
  const auto* found = std::ranges::find(tuning::kCards, name, &tuning::DeviceProfile::name);
  TORCH_CHECK(found != tuning::kCards.end(),
              "card must be one of T4, A100, RTX 4090, H100, B200, RTX 5090, got '", name, "'");
  return *found;
}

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
              "matrix, int8, fused, nearest, pruned, skip, got '",
              path, "'");
  std::string previous = forced ? name_of(*forced) : "";
  forced.reset();
  if (!path.empty()) forced = static_cast<SearchPath>(found - kNames.begin());
  return previous;
}

diagnostics::SearchRecord diagnostics::last_search() { return latest; }

tuning::DeviceProfile gpu_profile([[maybe_unused]] unsigned index) {
#ifdef TORCH_KNN_WITH_CUDA
  const tuning::DeviceProfile* card = posed_card;
  return card ? real_profile(index).posing_as(*card) : real_profile(index);
#else
  refuse_cuda();
#endif
}

void diagnostics::pose_as(const std::string& card) {
  posed_card = card.empty() ? nullptr : &card_named(card);
}

std::string diagnostics::planned_path(const std::string& card, int64_t queries, int64_t rows,
                                      int64_t width, int64_t k, const std::string& metric,
                                      bool is_double) {
  constexpr int64_t kMostRows = kLargest<int32_t>;
  TORCH_CHECK(
      std::min({queries, rows, width, k}) >= 1 && std::max({queries, rows, width, k}) <= kMostRows,
      "queries, rows, width and k must be from 1 to ", kMostRows);
  Metric parsed = parse_metric(metric, 3);
  if (parsed == Metric::Correlation) parsed.kind = Metric::Cosine;
  if (parsed.is_binary()) {
    parsed.parameter = static_cast<double>(width);
    width = word_count(width);
  }
  const tuning::SearchShape shape = {{1, queries, nullptr},
                                     {1, rows, nullptr},
                                     width,
                                     k,
                                     parsed,
                                     is_double,
                                     width % cuda::kVecSize == 0 ? 4 : 0};
  const SearchPath path = tuning::choose_path(shape, card_named(card), forced_path());
  if (path != SearchPath::Wgmma && path != SearchPath::Mma) return name_of(path);
  return name_of(tuning::choose_rounds(shape, path, forced_path()).recorded_path());
}

}  // namespace torch_knn
