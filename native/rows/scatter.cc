// Reducing rows into the places that some indices name.
//
// The result is cut into blocks. For each, one thread looks through all the indices and takes the
// block's terms in their given order. So no two threads write to the same number, and the bits do
// not depend on how the work was cut. Sorting the terms by block first measured slower.
#include <type_traits>

#include "parallel/range.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "rows/table.h"

namespace fluxlet {
namespace {

// In half precision a block is reduced in scratch memory, of at most about this many floats.
constexpr int64_t kLargestBlock = 1 << 20;
// The indices that are looked through at a time.
constexpr int64_t kRun = 2048;

template <class T>
class Scatter {
 public:
  explicit Scatter(const Call& call)
      : table_(call, 2),
        size_(call.output_shape(0)[0]),
        width_(table_.width),
        count_(call.input_shape(1)[0]),
        indices_(call.input<int32_t>(1, {count_})),
        sources_(call.optional_input<int32_t>(3, {count_})),
        result_(call.output<T>(0, {size_, width_})) {
    require(call.has_input(3) || table_.rows == count_, "each index needs a row");
    require(table_[0] != result_, "the result cannot take the place of the table");
    if (call.input_shape(0).rank() == 0) {
      initial_ = float(*call.input<T>(0, {}));
    } else {
      start_ = call.input<T>(0, {size_, width_});
    }
    groups_ = call.has_input(4) ? call.input_shape(4)[1] : 1;
    require(width_ % groups_ == 0, "the weights must divide a row into equal groups");
    weights_ = call.optional_input<T>(4, {count_, groups_});
  }

  template <class Combine>
  void run(Team& team, Combine combine) const {
    const int64_t work = (count_ + size_) * (3 * ceil_div(width_, kLanes) + 10);
    const int64_t threads = threads_for(team, work);
    const int64_t least = kInPlace ? 1 : ceil_div(size_ * width_, kLargestBlock);
    // A result with few rows is also cut by columns.
    const Pieces blocks(size_, round_up(least, threads)), strips(width_, threads / size_, 32);
    share(team, work, blocks.count() * strips.count(), [&](int64_t item) {
      const Range columns = strips[take_digit(item, strips.count())];
      reduce(blocks[item], columns, combine);
    });
  }

 private:
  static constexpr bool kInPlace = std::is_same_v<T, float>;

  template <class Combine>
  void reduce(Range rows, Range columns, Combine combine) const {
    const Scratch<float> wide(kInPlace ? 1 : rows.size() * width_);
    float* totals = wide;
    if constexpr (kInPlace) totals = result_ + rows.begin * width_;
    if (!kInPlace || start_ != result_) begin(rows, columns, totals);
    const auto total_of = [&](int64_t i) { return totals + (indices_[i] - rows.begin) * width_; };
    int64_t terms[kRun];
    for (int64_t first = 0; first < count_; first += kRun) {
      const int64_t found = find({first, std::min(count_, first + kRun)}, rows, terms);
      for (int64_t k = 0; k < found; ++k) {
        const int64_t later = terms[std::min(k + kRowsAhead, found - 1)];
        fetch(row_of(later) + columns.begin, columns.size());
        fetch(total_of(later) + columns.begin, columns.size());
        take_in(terms[k], columns, total_of(terms[k]), combine);
      }
    }
    if (!kInPlace) finish(rows, columns, totals);
  }

  // Lists those of `among` whose index lies in `rows`, with no branch to mispredict.
  int64_t find(Range among, Range rows, int64_t* terms) const {
    int64_t found = 0;
    for (int64_t i = among.begin; i < among.end; ++i) {
      terms[found] = i;
      found += uint64_t(indices_[i] - rows.begin) < uint64_t(rows.size());
    }
    return found;
  }

  const T* row_of(int64_t term) const { return table_[sources_ ? sources_[term] : term]; }

  // Out of line, as is `finish`, so that all four reductions share one copy.
  __attribute__((noinline)) void begin(Range rows, Range columns, float* totals) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t at = i * width_ + columns.begin;
      if (start_) convert(start_ + rows.begin * width_ + at, columns.size(), totals + at);
      if (!start_) std::fill_n(totals + at, columns.size(), initial_);
    }
  }

  __attribute__((noinline)) void finish(Range rows, Range columns, const float* totals) const {
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t at = i * width_ + columns.begin;
      convert(totals + at, columns.size(), result_ + rows.begin * width_ + at);
    }
  }

  template <class Combine>
  FLUXLET_INLINE void take_in(int64_t term, Range columns, float* total, Combine combine) const {
    const T* row = row_of(term);
    const auto over = [&](int64_t begin, int64_t end, auto scaled) FLUXLET_INLINE_LAMBDA {
      for_each_vector(end - begin, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        float* at = total + begin + j;
        store(at, combine(load(at, lanes), scaled(load(row + begin + j, lanes))), lanes);
      });
    };
    if (!weights_) return over(columns.begin, columns.end, [](Vec x) { return x; });
    for (int64_t group = 0, each = width_ / groups_; group < groups_; ++group) {
      const int64_t begin = std::max(columns.begin, group * each);
      const int64_t end = std::min(columns.end, (group + 1) * each);
      const float weight = float(weights_[term * groups_ + group]);
      if (begin < end) over(begin, end, [weight](Vec x) { return x * weight; });
    }
  }

  const Table<T> table_;
  const int64_t size_, width_, count_;
  const int32_t *indices_, *sources_;
  T* const result_;
  const T *start_ = nullptr, *weights_;
  float initial_ = 0;
  int64_t groups_;
};

}  // namespace

// start, indices (int32), table, sources (int32, optional), weights (optional) -> result.
//
// The result begins as `start`, which is one number or an array whose place it may take. Its row
// `indices[i]`, if there is one, then takes in `table[sources[i]] * weights[i]` by the option
// "reduce". Each of a term's weights scales an equal part of its row.
FLUXLET_KERNEL(scatter_rows, float, BFloat16, Float16) {
  const Scatter<T> scatter(call);
  const auto run = [&](auto combine) { scatter.run(call.team, combine); };
  const auto reduce = call.option<std::string_view>("reduce");
  if (reduce == "sum") return run([](Vec total, Vec x) { return total + x; });
  if (reduce == "prod") return run([](Vec total, Vec x) { return total * x; });
  if (reduce == "max") return run([](Vec total, Vec x) { return x == x ? larger(x, total) : x; });
  require(reduce == "min", "the reduction must be sum, prod, max or min");
  run([](Vec total, Vec x) { return x == x ? smaller(x, total) : x; });
}

}  // namespace fluxlet
