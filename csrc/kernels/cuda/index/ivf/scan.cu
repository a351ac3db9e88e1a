// A block keeps its tile's queries in shared memory. Each warp streams its parts of the list from
// the store straight into registers, so warps never wait for one another.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/index/ivf/bounds.cuh"
#include "kernels/cuda/index/ivf/stage.cuh"

namespace torch_knn::cuda {
namespace {

#if __CUDA_ARCH__ >= 800

template <class Rows>
__device__ int slices_of(const ivf::Store& store) {
  return (static_cast<uint32_t>(store.width) + Rows::kSliceColumns - 1) / Rows::kSliceColumns;
}

// The three least keys of a set. A key's low byte is its row's mark.
struct Podium {
  float first;
  float second;
  float third;

  __device__ __forceinline__ void take(float key) {
    third = fminf(third, fmaxf(second, key));
    second = fminf(second, fmaxf(first, key));
    first = fminf(first, key);
  }
};

// Lane 4 g + t loads a quarter of rows g, g + 8, g + 16 and g + 24 of a run, and looks after the
// t-th of those. Its sums are of queries g and g + 8 of each product, with rows 2 t and 2 t + 1 of
// each eight.
//
// A multiprocessor has few warps to hide a branch behind. So the number of products is a constant,
// and a slice's loop is one straight piece of code.
template <class Rows, int kProducts>
class WarpScan {
 public:
  __device__ WarpScan(const ivf::ListSearch& search, const ListScan& scan, PairTile tile,
                      const uint32_t* words, const StagedPair* pairs)
      : search_(search),
        scan_(scan),
        tile_(tile),
        list_(search.store.rows_of(tile.list)),
        bounds_(search),
        slices_(slices_of<Rows>(search.store)),
        runs_(ceil_div(list_.size, kRunRows)),
        pairs_(pairs),
        queries_(ptx::shared_address(words) + lane_id() % 16 * staged_bytes(slices_) +
                 lane_id() / 16 * 16) {}

  __device__ __forceinline__ void run(int first_part, int part_step) {
    const auto after = [&](int run, int part) {
      if (run + scan_.parts < runs_) return run + scan_.parts;
      return part + part_step < scan_.parts ? part + part_step : runs_;
    };
    if (first_part < runs_) {
      next_slot_ = slot_in(first_part);
      step_to(slot_in(after(first_part, first_part)));
      Slots slots;
      spread(slot_, slots);
      rows_.load(search_.store, tile_.list, slots, 0);
    }
    measure_tile();
    for (int part = first_part; part < scan_.parts; part += part_step) {
#pragma unroll
      for (Podium& podium : podiums_) podium = {kNoKey, kNoKey, kNoKey};
      widest_ = 0;
      uint32_t mark = 0;
      for (int run = part; run < runs_; run += scan_.parts, mark += 8) {
        Sum sums[kProducts][4][4] = {};
        const Sum square = multiply_run(sums);
        const OwnRow own = own_;
        const int next = after(run, part);
        step_to(slot_in(after(next, run + scan_.parts < runs_ ? part : part + part_step)));
        take_run(sums, square, own, int64_t{run} * kRunRows + own_row() < list_.size, mark);
      }
      write_scores(part);
    }
  }

 private:
  static constexpr Operand kOperand = Rows::kOperand;
  static constexpr bool kHasLevels = kOperand != Operand::Bf16;
  using Sum = typename Rows::Sum;

  // As it was loaded, since any arithmetic would wait for that.
  struct OwnRow {
    int64_t id;
    float scale;
    float inverse_norm;
    float fit;
  };

  __device__ static int own_row() { return lane_id() % 4 * 8 + lane_id() / 4; }

  // Past the list's end, its last row stands in.
  __device__ uint32_t slot_in(int run) const {
    return list_.slot(min(int64_t{run} * kRunRows + own_row(), list_.size - 1));
  }

  // From each lane's own row to the four that it loads.
  template <class T>
  __device__ static void spread(T own, T (&four)[4]) {
#pragma unroll
    for (int row = 0; row < 4; ++row) four[row] = __shfl_sync(kAllLanes, own, row, 4);
  }

  __device__ __forceinline__ void step_to(uint32_t slot_after_next) {
    const ivf::Store& store = search_.store;
    slot_ = next_slot_;
    next_slot_ = slot_after_next;
    own_ = {__ldg(store.ids + slot_), kHasLevels ? __ldg(store.scales + slot_) : 1,
            store.inverse_norms ? __ldg(store.inverse_norms + slot_) : 1,
            kOperand == Operand::Int8 && store.estimates ? __ldg(store.fits + slot_) : 1};
  }

  __device__ void measure_tile() {
    if (kOperand == Operand::Int8) {
      for (int i = lane_id(); i < tile_.size; i += kWarp) {
        rounding_ = fmaxf(rounding_, pairs_[i].rounding);
      }
      rounding_ = max_lanes<kWarp>(rounding_);
    }
    if (!kHasLevels && search_.metric != Metric::InnerProduct) return;
    const float* centroid = search_.store.centroid(tile_.list);
#pragma unroll 8
    for (int column = lane_id(); column < search_.store.width; column += kWarp) {
      centre_ = fmaf(centroid[column], centroid[column], centre_);
    }
    centre_ = sum_lanes<kWarp>(centre_);
  }

  // Returns the sum of the own row's squares. It leaves the next run's first slice loading.
  __device__ __forceinline__ Sum multiply_run(Sum (&sums)[kProducts][4][4]) {
    const ivf::Store& store = search_.store;
    Slots slots;
    Slots next_slots;
    spread(slot_, slots);
    spread(next_slot_, next_slots);
    if constexpr (!kHasLevels) spread(own_.inverse_norm, rows_.inverse_norms);
    Sum squares[4] = {};
#pragma unroll 1
    for (int slice = 0; slice < slices_; ++slice) {
      uint4 operands[4];
#pragma unroll
      for (int row = 0; row < 4; ++row) operands[row] = rows_.operand(row, squares[row]);
      const bool is_last = slice + 1 == slices_;
#pragma unroll
      for (int row = 0; row < 4; ++row) slots[row] = is_last ? next_slots[row] : slots[row];
      rows_.load(store, tile_.list, slots, is_last ? 0 : slice + 1);
      // Or the compiler would put the loads off until the products are done.
      __syncwarp();
      multiply_slice(sums, operands, slice);
    }
    Sum own = 0;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const Sum square = sum_lanes<4>(squares[row]);
      if (lane_id() % 4 == row) own = square;
    }
    return own;
  }

  __device__ __forceinline__ void multiply_slice(Sum (&sums)[kProducts][4][4],
                                                 const uint4 (&operands)[4], int slice) const {
    const auto product_bytes = static_cast<uint32_t>(kPairsPerProduct * staged_bytes(slices_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        uint32_t queries[4];
        ptx::ldmatrix_x4(queries, queries_ + product * product_bytes + slice * kListSliceBytes +
                                      half * kListSliceBytes / 2);
#pragma unroll
        for (int row = 0; row < 4; ++row) {
          const uint4 own = operands[row];
          multiply<kOperand>(sums[product][row], queries, half ? own.z : own.x,
                             half ? own.w : own.y);
        }
      }
    }
  }

  __device__ __forceinline__ void take_run(const Sum (&sums)[kProducts][4][4], Sum own_square,
                                           OwnRow own, bool exists, uint32_t mark) {
    float square = own_square;
    KeyTerms terms = {bounds_.bias(square)};
    if constexpr (kHasLevels) {
      const int padding = slices_ * Rows::kSliceColumns - static_cast<int>(search_.store.width);
      // These follow Store's scale, inverse_norm and excess_share.
      const float scale = kOperand == Operand::Int8 ? own.scale / own.fit : own.scale;
      const float inverse_norm =
          search_.store.estimates && own.inverse_norm != 0 ? 1 : own.inverse_norm;
      const float norm = scale * ptx::sqrt_approx(own_square - Rows::padding_square(padding));
      square = norm * norm;
      terms = bounds_.terms(scale, norm, inverse_norm, 1 - own.fit, rounding_);
    }
    const bool takes_part = exists && search_.takes_part(own.id);
    if (!takes_part) terms = {kNoKey};
    // A row that takes no part can still overflow the products.
    widest_ = fmaxf(widest_, !(square < kMaxSquare) ? kMaxSquare : takes_part ? square : 0);
    if (search_.query_labels.groups) {
      take_keys<true>(sums, terms, takes_part ? search_.id_labels.corpus_group(own.id) : -1, mark);
    } else {
      take_keys<false>(sums, terms, -1, mark);
    }
  }

  template <bool kGroups>
  __device__ __forceinline__ void take_keys(const Sum (&sums)[kProducts][4][4], KeyTerms own,
                                            int64_t own_group, uint32_t mark) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto its = [&](auto value) {
        return __shfl_sync(kAllLanes, value, (lane_id() % 4 * 2 + i % 2) * 4 + i / 2);
      };
      const KeyTerms terms = {its(own.bias), kHasLevels ? its(own.weight) : 0,
                              kHasLevels ? its(own.scale) : 0,
                              kOperand == Operand::Int8 ? its(own.slack) : 0};
      const int64_t group = kGroups ? its(own_group) : 0;
#pragma unroll
      for (int query = 0; query < 2 * kProducts; ++query) {
        const StagedPair& pair = pairs_[8 * query + lane_id() / 4];
        const float product = sums[query / 2][i / 2][query % 2 * 2 + i % 2];
        float key = kHasLevels ? fmaf(-pair.step, fmaf(terms.scale, product, terms.slack),
                                      fmaf(terms.weight, pair.square, terms.bias))
                               : terms.bias - product;
        if (kGroups && (pair.group == group) != search_.same_group) key = kNoKey;
        podiums_[query].take(with_mark(key, mark + i));
      }
    }
  }

  __device__ __forceinline__ void write_scores(int part) const {
    const float most = max_lanes<kWarp>(widest_);
    const bool is_bounded = most < kMaxSquare && centre_ < kMaxSquare;
    const float widest = bounds_.norm_of(most);
    const float centre = bounds_.norm_of(centre_);
    const uint32_t own_set = part * kSetsPerPart + lane_id() % 4;
#pragma unroll
    for (int query = 0; query < 2 * kProducts; ++query) {
      const StagedPair pair = pairs_[8 * query + lane_id() / 4];
      const Podium podium = podiums_[query];
      const float offset = bounds_.offset(pair, widest, centre);
      const auto score = [&](float key) {
        return is_bounded & (pair.square < kMaxSquare) ? -(key + offset) : kUnbounded;
      };
      const uint64_t set =
          uint64_t{static_cast<uint32_t>(pair.scores)} * static_cast<uint32_t>(scan_.sets()) +
          own_set;
      const float best = score(podium.first);
      const RunnersUp others = {bounds_.marked(score(podium.second), podium.first),
                                bounds_.marked(score(podium.third), podium.second)};
      if (8 * query + lane_id() / 4 < tile_.size) {
        scan_.best[set] = best;
        scan_.runners_up[set] = others;
      }
    }
  }

  const ivf::ListSearch& search_;
  const ListScan& scan_;
  const PairTile tile_;
  const ivf::ListRows list_;
  const SetBounds<kOperand> bounds_;
  const int slices_;
  const int runs_;
  const StagedPair* const pairs_;
  const uint32_t queries_;  // The shared address that this lane gives to ldmatrix.
  float rounding_ = 0;
  float centre_ = 0;  // The centroid's square, where the bounds need it.
  Rows rows_;
  // Of this lane's own row, in the run that is due and in the one after it.
  uint32_t slot_ = 0;
  uint32_t next_slot_ = 0;
  OwnRow own_;
  Podium podiums_[2 * kProducts];
  float widest_ = 0;
};

#endif

template <class Rows>
__global__ void __launch_bounds__(kMostScanWarps* kWarp, 1)
    scan_lists(const __grid_constant__ ivf::ListSearch search,
               const __grid_constant__ ListScan scan) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 staged[];
  const uint32_t number = blockIdx.x / scan.blocks_per_tile;
  if (!scan.has_tile(number)) return;
  const PairTile tile = scan.tiles[number];
  const int pair_words = staged_bytes(slices_of<Rows>(search.store)) / 4;
  auto* words = reinterpret_cast<uint32_t*>(staged);
  auto* pairs = reinterpret_cast<StagedPair*>(words + scan.tile_pairs * pair_words);
  stage_queries<Rows::kOperand>(search, scan, tile, words, pair_words, pairs);
  __syncthreads();
  // The shuffle shows the compiler that a warp's lanes agree on it.
  const int part = blockIdx.x % scan.blocks_per_tile * scan.warps +
                   __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const auto run = [&]<int kProducts>() {
    WarpScan<Rows, kProducts>(search, scan, tile, words, pairs)
        .run(part, scan.blocks_per_tile * scan.warps);
  };
  switch (padded_pairs(tile.size) / kPairsPerProduct) {
    case 1:
      return run.template operator()<1>();
    case 2:
      return run.template operator()<2>();
    case 4:
      return run.template operator()<4>();
    default:
      return run.template operator()<kMaxTilePairs / kPairsPerProduct>();
  }
#else
  __trap();
#endif
}

template <class Rows>
void launch(const ivf::ListSearch& search, const ListScan& scan, Device device) {
  SharedMemoryKernel<scan_lists<Rows>, kAsMuchAsFits>::launch(
      scan.max_tiles * scan.blocks_per_tile, scan.warps * kWarp,
      scan.tile_pairs * pair_bytes(search.store), device, search, scan);
}

}  // namespace

void launch_list_scan(const ivf::ListSearch& search, const ListScan& scan, Device device) {
  using ivf::Storage;
  constexpr std::array kByBits = {launch<PlaneRows<1>>, launch<PlaneRows<2>>, launch<PlaneRows<3>>,
                                  launch<PlaneRows<4>>};
  const bool aligned = is_aligned(search);
  const auto either = [&](bool is_first, auto first, auto second) {
    (is_first ? first : second)(search, scan, device);
  };
  switch (search.store.storage) {
    case Storage::Float32:
      return either(aligned, launch<RoundedRows<Storage::Float32, true>>,
                    launch<RoundedRows<Storage::Float32, false>>);
    case Storage::Pq:
      return either(aligned, launch<RoundedRows<Storage::Pq, true>>,
                    launch<RoundedRows<Storage::Pq, false>>);
    case Storage::Float16:
      return either(search.store.words % 4 == 0, launch<PlainRows<Operand::Fp16, true>>,
                    launch<PlainRows<Operand::Fp16, false>>);
    case Storage::Int8:
      return launch<PlainRows<Operand::Int8, true>>(search, scan, device);
    case Storage::Rabitq:
      return kByBits.at(search.store.bits - 1)(search, scan, device);
  }
}

}  // namespace torch_knn::cuda
