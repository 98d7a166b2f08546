// A dense layer with the cross-entropy of its logits, a block of rows at a time. A block's logits
// become their own gradient and go into both backward products before the next block replaces them.
#include <vector>

#include "dense/matmul.h"
#include "kernel.h"
#include "loss/head_row.h"
#include "parallel/scratch.h"
#include "parallel/share.h"

namespace fluxlet {
namespace {

template <class T>
class Head {
 public:
  Head(const Call& call, bool float_weight)
      : team_(call.team),
        transposed_(call.option<bool>("transposed")),
        smoothed_(call.option<bool>("smoothed")),
        finds_best_(call.option<bool>("finds_best")),
        x_shape_(call.input_shape(0)),
        each_(x_shape_.leading()),
        width_(x_shape_[-1]),
        classes_(call.input_shape(1)[transposed_ ? 0 : 1]),
        block_rows_(call.output_shape(0)[0]),
        w_shape_(transposed_ ? Shape{classes_, width_} : Shape{width_, classes_}),
        x_(call.input<T>(0, x_shape_)),
        w_(float_weight ? Numbers(call.input<float>(1, w_shape_)) : call.input<T>(1, w_shape_)),
        bias_(call.optional_input<float>(2, {classes_})),
        labels_(call.input<int32_t>(3, each_)),
        counted_(call.input<int32_t>(4, each_)),
        weights_(call.optional_input<float>(5, {classes_})),
        logits_(call.output<T>(0, {block_rows_, classes_})),
        losses_(call.output<float>(1, each_)),
        spreads_(call.output<float>(2, each_)),
        log_sums_(call.output<float>(3, each_)),
        best_(call.output<float>(4, each_)),
        instructions_(bf16::instructions_for<T>(call)) {}

  void add_gradients(const Call& call) {
    dlosses_ = call.input<float>(6, each_), dspreads_ = call.input<float>(7, each_);
    dlog_sums_ = call.input<float>(8, each_);
    int next = 5;
    if (call.option<bool>("for_input")) dx_ = call.output<T>(next++, x_shape_);
    if (call.option<bool>("for_weight")) dw_ = call.output<float>(next++, w_shape_);
    if (call.option<bool>("for_bias")) db_ = call.output<float>(next++, {classes_});
  }

  void run() {
    const int64_t learning = choose_rows();
    for (float* result : {losses_, spreads_, log_sums_, best_})
      std::fill_n(result, each_.size(), 0.0f);
    if (dw_ && learning == 0) std::fill_n(dw_, w_shape_.size(), 0.0f);
    if (db_) std::fill_n(db_, classes_, 0.0f);
    const Pieces blocks = Pieces::of_size(rows_.size(), block_rows_);
    Scratch<T> x(block_rows_ * width_);
    for (int64_t index = 0; index < blocks.count(); ++index) {
      const Range block = blocks[index];
      forward(block, x);
      if (block.begin < learning) backward({block.begin, std::min(block.end, learning)}, x);
    }
  }

 private:
  bool learns(int64_t row) const {
    if (!dlosses_ || !counted_[row]) return false;
    const bool is_stray = labels_[row] < 0 || labels_[row] >= classes_;
    return is_stray || dlosses_[row] != 0 || dspread(row) != 0 || dlog_sums_[row] != 0;
  }
  float dspread(int64_t row) const { return smoothed_ ? dspreads_[row] : 0; }

  // Lists the rows whose logits are needed, and returns how many of the first have a gradient.
  int64_t choose_rows() {
    std::vector<int64_t> others;
    for (int64_t row = 0; row < each_.size(); ++row) {
      if (learns(row)) {
        rows_.push_back(row);
        continue;
      }
      if (counted_[row] || finds_best_) others.push_back(row);
      if (dx_) std::fill_n(dx_ + row * width_, width_, T(0.0f));
    }
    const int64_t learning = rows_.size();
    rows_.insert(rows_.end(), others.begin(), others.end());
    return learning;
  }

  // Calls body(place in the block, row). Neighbours go to one thread, which fetches ahead.
  template <class Body>
  void for_each_row(Range block, int64_t work_of_row, const Body& body) {
    const int64_t work = block.size() * work_of_row;
    const Pieces pieces(block.size(), 8 * threads_for(team_, work));
    share(team_, work, pieces.count(), [&](int64_t piece) {
      for (auto [i, end] = pieces[piece]; i < end; ++i) body(i, rows_[block.begin + i]);
    });
  }

  void product(Matmul m) {
    m.instructions = instructions_;
    multiply(team_, m);
  }

  void forward(Range block, T* x) {
    for_each_row(block, width_ / 4, [&](int64_t i, int64_t row) {
      std::copy_n(x_ + row * width_, width_, x + i * width_);
    });
    const Result logits = {logits_, classes_, nullptr, bias_};
    product({block.size(), width_, classes_, x, false, w_, transposed_, logits});
    for_each_row(block, 40 * classes_ / kLanes, [&](int64_t i, int64_t row) {
      HeadRow<T> scores(logits_ + i * classes_, classes_, labels_[row]);
      if (finds_best_) best_[row] = scores.best();
      if (counted_[row]) losses_[row] = scores.loss(), log_sums_[row] = scores.log_sum_exp();
      if (counted_[row] && smoothed_) spreads_[row] = scores.spread_loss(weights_);
      if (learns(row)) scores.become_gradient(dlosses_[row], dspread(row), dlog_sums_[row]);
    });
  }

  void backward(Range block, const T* x) {
    if (dx_) input_gradient(block);
    if (db_) bias_gradient(block.size());
    if (!dw_) return;
    const T *left = transposed_ ? logits_ : x, *right = transposed_ ? x : logits_;
    Matmul m = {w_shape_[0], block.size(), w_shape_[1], left,
                true,        right,        false,       {dw_, w_shape_[1]}};
    m.c.adds = block.begin > 0;
    product(m);
  }

  void input_gradient(Range block) {
    Scratch<> dx(block_rows_ * width_);
    Matmul m = {block.size(), classes_, width_,       logits_,
                false,        w_,       !transposed_, {dx.data(), width_}};
    m.is_deep = true;
    product(m);
    for_each_row(block, width_ / 4, [&](int64_t i, int64_t row) {
      convert(dx + i * width_, width_, dx_ + row * width_);
    });
  }

  void bias_gradient(int64_t count) {
    const Pieces pieces = Pieces::of_size(classes_, 512, 16);
    share(team_, count * classes_ / 4, pieces.count(), [&](int64_t piece) {
      const Range columns = pieces[piece];
      float* sums = db_ + columns.begin;
      for (int64_t i = 0; i < count; ++i) {
        const T* terms = logits_ + i * classes_ + columns.begin;
        for_each_vector(columns.size(), [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
          store(sums + j, load(sums + j, lanes) + load(terms + j, lanes), lanes);
        });
      }
    });
  }

  Team& team_;
  const bool transposed_, smoothed_, finds_best_;
  const Shape x_shape_, each_;
  const int64_t width_, classes_, block_rows_;
  const Shape w_shape_;
  const T* x_;
  const Numbers w_;
  const float* bias_;
  const int32_t *labels_, *counted_;
  const float* weights_;
  T* logits_;
  float *losses_, *spreads_, *log_sums_, *best_;
  const bf16::Instructions* instructions_;
  const float *dlosses_ = nullptr, *dspreads_ = nullptr, *dlog_sums_ = nullptr;
  T* dx_ = nullptr;
  float *dw_ = nullptr, *db_ = nullptr;
  std::vector<int64_t> rows_;
};

template <class T>
void run_head(const Call& call, bool float_weight) {
  Head<T> head(call, float_weight);
  if (call.has_input(6)) head.add_gradients(call);
  head.run();
}

}  // namespace

// x, w, bias?, labels, counted, class weights?, dlosses?, dspreads?, dlog_sums?
//   -> room for a block's logits, losses, spreads, log_sums, best, dx?, dw?, dbias?
// ops/kernels/head.py defines the results and the options. Labels and `counted` are int32.
FLUXLET_KERNEL(head, float, BFloat16, Float16) { run_head<T>(call, false); }

// The same with a float weight.
FLUXLET_KERNEL(head_mixed, BFloat16, Float16) { run_head<T>(call, true); }

}  // namespace fluxlet
