#pragma once

#include <string>

#include "tuning/paths.h"

namespace torch_knn {

std::string name_of(SearchPath path);

SearchPath forced_path();

bool is_recording_searches();

void record_search(SearchPath path, int64_t redone_queries = 0, double skipped_share = 0);

}  // namespace torch_knn
