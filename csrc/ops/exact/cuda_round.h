#pragma once

#include "ops/exact/cuda_paths.h"
#include "tuning/filter_plan.h"

namespace torch_knn {

// One round of the filter: it packs the rows, and takes the queries through in chunks. It keeps its
// memory, which the refinement uses again.
template <class T>
class FilterRound {
 public:
  struct Options {
    cuda::Packing packing;
    bool uses_wgmma;
    bool has_two_phases;    // For one part, and a k whose selectors fit shared memory.
    bool reports_progress;  // A later round seldom has anything to do.

    int64_t* skipped = nullptr;  // Counts the tiles that blocks of queries skip.
    int64_t spare_tiles = 0;
  };

  // Of the work, the corpus and the chunk are left to fill in.
  FilterRound(const cuda::FilterWork<T>& work, const Options& options, cuda::Device device);

  // Its first kernel sets the counters to zero.
  void run(cuda::Counters counters);

  // For a rough request of floats: one scan, whose best row is taken on trust.
  void run_roughly(cuda::Counters counters);

  // For a search that brings its own scan: packs the rows, and makes room for so many query blocks.
  void prepare(cuda::Counters counters, int64_t blocks);

  // With room for its largest chunk.
  const cuda::FilterWork<T>& work() const { return work_; }
  const tuning::FilterPlan& plan() const { return plan_; }

 private:
  class Reranker;

  void allocate_corpus();
  void allocate_chunk(int64_t blocks);
  void allocate_lists(int64_t maxima);
  cuda::Scan scan_of(const cuda::FilterWork<T>& work, const tuning::ChunkPlan& chunk,
                     int number) const;

  cuda::FilterWork<T> work_;
  Options options_;
  cuda::Device device_;
  tuning::FilterPlan plan_;
  cuda::SegmentPlan segments_;
  Scratch scratch_;
};

// On the device, and zero at the start.
struct RefineCounters {
  int64_t list_offsets[2][2];
  cuda::CrewCounts crew;
};

// Takes over from a round whose retry list has reaches.
template <class T>
void run_refinement(const FilterRound<T>& round, int64_t spare_tiles, RefineCounters* counters,
                    cuda::Device device);

}  // namespace torch_knn
