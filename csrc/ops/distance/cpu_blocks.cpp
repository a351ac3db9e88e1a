#include <numeric>

#include "kernels/common/distance/centres.h"
#include "kernels/cpu/distance/pair_blocks.h"
#include "ops/distance/back_ends.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

constexpr int64_t kLeastBlockSide = 16;

// The items that read each part of an input, part after part.
std::vector<int64_t> items_by_part(const Items& items, Side side) {
  std::vector<int64_t> order(items.output.count);
  std::iota(order.begin(), order.end(), 0);
  if (const int64_t* parts = side == Side::Query ? items.query_parts : items.corpus_parts) {
    std::ranges::sort(order, {}, [&](int64_t item) { return std::pair(parts[item], item); });
  }
  return order;
}

// Blocks of different threads lie side by side. If they were the first to write a new page, each
// would wait for the system to map it.
template <class T>
void touch_pages(T* values, int64_t count) {
  constexpr int64_t kPageValues = 4096 / sizeof(T);
  parallel_rows(count / kPageValues, kPageValues / 8, [&](Span pages) {
    for (int64_t i = 0; i < pages.size; ++i) values[(pages.begin + i) * kPageValues] = 0;
  });
}

}  // namespace

template <class T>
CpuCentres<T>::CpuCentres(const Pairs<T>& pairs) : width_(pairs.query.width) {
  if (pairs.metric == Metric::InnerProduct) return;
  values_.resize(pairs.items.corpus.count * width_);
  parallel_for_on_cpu(std::ssize(values_), 128,
                      ChooseCentres<T>{pairs.corpus, pairs.items.corpus, width_, values_.data()});
}

template <class T>
bool cpu_blocks_pay(const Pairs<T>& pairs) {
  return !pairs.indices && pairs.metric.is_product() &&
         std::min(pairs.items.output.max_size, pairs.k) >= kLeastBlockSide;
}

template <class T>
void measure_by_cpu_blocks(const Pairs<T>& pairs, T* distances) {
  touch_pages(distances, pairs.count());
  const CpuCentres<T> centres(pairs);
  const int64_t side = cpu::block_side(pairs.query.width);
  const int64_t n = pairs.items.output.max_size;
  const int64_t across = ceil_div(pairs.k, side);
  const int64_t columns = pairs.items.output.count * across;
  // A task transposes its corpus rows once, for a run of the queries.
  const int64_t runs =
      std::min(ceil_div(n, side), ceil_div(8 * int64_t{at::get_num_threads()}, columns));
  const int64_t run = round_up(ceil_div(n, runs), side);
  CpuScratch memory;
  parallel_tasks_with(
      columns * runs,
      [&] { return cpu::PairBlocks<T>(pairs, Side::Corpus, instruction_set(), &memory); },
      [&](cpu::PairBlocks<T>& blocks, int64_t task) {
        const Item item = pairs.items[task % columns / across];
        const int64_t first = task % across * side;
        blocks.hold({item.corpus.begin + first, std::min(side, pairs.k - first)},
                    centres.of(item.corpus_part));
        const int64_t end = std::min(n, (task / columns + 1) * run);
        for (int64_t query = task / columns * run; query < end; query += side) {
          cpu::check_interrupt();
          blocks.meet({item.query_begin + query, std::min(side, n - query)});
          blocks.measure(distances + (item.output.begin + query) * pairs.k + first, pairs.k);
        }
      });
}

template <class T>
void differentiate_by_cpu_blocks(const PairGradients<T>& work, Side side) {
  const Pairs<T>& pairs = work.pairs;
  const CpuCentres<T> centres(pairs);
  const bool is_query = side == Side::Query;
  const int64_t own_size = is_query ? pairs.items.output.max_size : pairs.k;
  const int64_t other_size = is_query ? pairs.k : pairs.items.output.max_size;
  const int64_t parts = pairs.side(side).rows / own_size;
  const std::vector<int64_t> items = items_by_part(pairs.items, side);
  const int64_t items_per_part = std::ssize(items) / parts;
  const int64_t other_side = cpu::block_side(pairs.query.width);
  // A row's gradient does not depend on the rows beside it, so this may go by the threads.
  const int64_t threads = ceil_div(at::get_num_threads(), parts);
  const int64_t own_side = std::max(
      ceil_div(own_size, round_up(ceil_div(own_size, other_side), threads)), kLeastBlockSide);
  const int64_t blocks_per_part = ceil_div(own_size, own_side);
  CpuScratch memory;
  parallel_tasks_with(
      parts * blocks_per_part,
      [&] { return cpu::PairBlocks<T>(pairs, side, instruction_set(), &memory); },
      [&](cpu::PairBlocks<T>& blocks, int64_t task) {
        const int64_t part = task / blocks_per_part;
        const int64_t own = task % blocks_per_part * own_side;
        const Span rows = {part * own_size + own, std::min(own_side, own_size - own)};
        for (int64_t turn = 0; turn < items_per_part; ++turn) {
          const Item item = pairs.items[items[part * items_per_part + turn]];
          blocks.hold(rows, centres.of(item.corpus_part));
          for (int64_t other = 0; other < other_size; other += other_side) {
            cpu::check_interrupt();
            blocks.meet({(is_query ? item.corpus.begin : item.query_begin) + other,
                         std::min(other_side, other_size - other)});
            const int64_t corner = item.output.begin * pairs.k +
                                   (is_query ? own * pairs.k + other : other * pairs.k + own);
            blocks.add_gradient(
                {work.distances + corner, work.upstream + corner * work.upstream_stride, pairs.k,
                 work.upstream_stride == 0, !is_query},
                work.gradient(side) + rows.begin * pairs.query.width);
          }
        }
      });
}

template class CpuCentres<float>;
template class CpuCentres<double>;
TORCH_KNN_INSTANTIATE(cpu_blocks_pay);
TORCH_KNN_INSTANTIATE(measure_by_cpu_blocks);
TORCH_KNN_INSTANTIATE(differentiate_by_cpu_blocks);

}  // namespace torch_knn
