// GEMM and convolution. A task is a block of rows times a strip of columns; a thread gathers and
// studies a block once, and keeps it in its cache for the strips that follow.

class Gemm {
 public:
  Gemm(const GemmJob& job, size_t threads)
      : job_(job),
        weights_(*job.weights),
        input_(resolve(job.input, job.x)),
        rows_(job.epilogue.out.shape[2]),
        depth_(weights_.padded_depth),
        in_place_(!job.windowed && weights_.depth == depth_ &&
                  (job.x.type == Type::s8) == kSignedInput),
        // Rows a multiple of 1 KiB apart would crowd into a few cache sets.
        stride_(depth_ % 1024 ? depth_ : depth_ + 64),
        tiles_(divide_up(rows_, kTileRows)),
        blocks_(count_blocks(threads)),
        most_rows_(divide_up(tiles_, blocks_) * kTileRows),
        sums_(layout_.add(most_rows_ * kStrip * 4)),
        row_sums_(layout_.add(job.weight_zero ? most_rows_ * 4 : 0)),
        notes_(layout_.add(Multiplier::notes_bytes(most_rows_, depth_))),
        gathered_(layout_.add(in_place_ ? 0 : most_rows_ * stride_)) {}

  void run(Pool& pool) const {
    const size_t strips = divide_up(weights_.columns, kStrip);
    const size_t tasks = weights_.groups * blocks_ * strips;
    parallel(pool, tasks, layout_.size, [&](size_t task, Worker& worker) {
      const size_t group = task / strips / blocks_, block = task / strips % blocks_;
      const size_t row = block * tiles_ / blocks_ * kTileRows;
      const size_t end = lesser(rows_, (block + 1) * tiles_ / blocks_ * kTileRows);
      const Rows rows{in_place_ ? row_of(job_.x, row, group) : at<uint8_t>(worker, gathered_),
                      in_place_ ? job_.x.stride[2] : ptrdiff_t(stride_), end - row, depth_,
                      input_.zero - (kSignedInput ? 128 : 0)};
      if (worker.holds != task / strips) prepare(rows, group, row, worker);
      worker.holds = task / strips;
      compute(rows, group, row, task % strips * kStrip, worker);
    });
  }

 private:
  static constexpr size_t kBlockBytes = 192 * 1024;  // of input: well within a level-2 cache
  static constexpr size_t kSmallWeights = 128 * 1024;
  static constexpr size_t kFewRows = 48, kManyRows = 144;

  size_t count_blocks(size_t threads) const {
    // Weights that stay in the cache can be read often, which lets the sums stay in level 1.
    const bool cached = depth_ * weights_.columns <= kSmallWeights;
    const size_t most = lesser(cached ? kFewRows : kManyRows, kBlockBytes / depth_);
    const size_t blocks = divide_up(tiles_, greater<size_t>(most / kTileRows, 4));
    // Threads share out rows if each gets enough to pay for reading all the weights, else columns.
    const bool by_rows = rows_ >= threads * kFewRows || weights_.columns < threads * kStrip;
    return lesser(tiles_, by_rows ? round_up(blocks, threads) : blocks);
  }

  void prepare(const Rows& rows, size_t group, size_t row, const Worker& worker) const {
    if (!in_place_) {
      gather(job_, input_.zero, group, row, rows.count, at<uint8_t>(worker, gathered_), stride_);
    }
    Multiplier::study(rows, weights_, at<uint8_t>(worker, notes_));
    if (!job_.weight_zero) return;
    for (size_t r = 0; r < rows.count; ++r) {
      uint32_t sum = 0u - uint32_t(input_.zero) * uint32_t(depth_);
      for (size_t k = 0; k < depth_; k += kUnit) {
        const uint8_t* unit = rows.data + ptrdiff_t(r) * rows.stride + k;
        for (size_t i = 0; i < kUnit; ++i) sum += uint8_t(unit[i] ^ (kSignedInput ? 0x80 : 0));
      }
      at<int32_t>(worker, row_sums_)[r] = int32_t(sum);
    }
  }

  void compute(const Rows& rows, size_t group, size_t row, size_t first,
               const Worker& worker) const {
    const size_t columns = lesser(kStrip, weights_.columns - first);
    const size_t packed = group * weights_.padded_columns + first;
    const size_t channel = group * job_.epilogue.group_step + first;
    const int32_t* bias = job_.epilogue.bias + channel;
    int32_t* sums = at<int32_t>(worker, sums_);
    for (size_t c = 0; c < columns; c += kPanelColumns) {
      int32_t raw_start[kPanelColumns];
      for (size_t i = 0; i < kPanelColumns; i += kLanes) {
        const I offset = mul_int(load(weights_.sums + packed + c + i), splat_int(rows.zero));
        store(raw_start + i, sub_int(load(bias + c + i), offset));
      }
      const Panel panel{weights_.values + (packed + c) * depth_, bias + c, raw_start};
      Multiplier::multiply(rows, weights_, panel, at<uint8_t>(worker, notes_), sums + c);
    }
    for (size_t r = 0; job_.weight_zero && r < rows.count; ++r) {
      const I row_sum = splat_int(at<int32_t>(worker, row_sums_)[r]);
      for (size_t c = 0; c < columns; c += kLanes) {
        int32_t* sum = sums + r * kStrip + c;
        store(sum, sub_int(load(sum), mul_int(row_sum, load(job_.weight_zero + channel + c))));
      }
    }
    Finisher(job_.epilogue, input_.scale, group, first, columns).finish(sums, row, rows.count);
  }

  const GemmJob& job_;
  const PackedWeights& weights_;
  const Params input_;
  const size_t rows_, depth_;
  const bool in_place_;
  const size_t stride_, tiles_, blocks_, most_rows_;
  Layout layout_;
  const size_t sums_, row_sums_, notes_, gathered_;
};

#ifdef QTOOL_WINOGRAD
#include "winograd.h"
#else
struct Winograd : Gemm {
  using Gemm::Gemm;
  static bool is_exact_for(const PackedWeights&) { return false; }
  static bool suits(const GemmJob&) { return false; }
};
#endif

void gemm(const GemmJob& job, Pool& pool) {
  if (Winograd::suits(job)) return Winograd(job, thread_count(pool)).run(pool);
  Gemm(job, thread_count(pool)).run(pool);
}
