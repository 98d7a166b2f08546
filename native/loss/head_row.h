// What a language model's head needs from one row of logits, and the row's gradient.
#pragma once

#include "loss/softmax_row.h"

namespace fluxlet {

template <class T>
class HeadRow {
 public:
  // A label out of range makes the losses and the gradient NaN.
  HeadRow(T* logits, int64_t classes, int32_t label)
      : x_(logits),
        classes_(classes),
        label_(label >= 0 && label < classes ? label : -1),
        peak_(largest(x_, classes)),
        sum_(sum_of_exponentials(x_, classes, peak_)),
        total_(label_ < 0 ? kNaN : sum_) {}

  float loss() const {
    return label_ < 0 ? kNaN : logarithm(total_) - shifted(at(label_), peak_)[0];
  }

  float log_sum_exp() const { return peak_ + logarithm(sum_); }

  // The place of the first NaN plus the number of classes, or else that of the first maximum.
  int64_t best() const {
    for (int64_t j = 0; __builtin_isnan(sum_) && j < classes_; ++j) {
      if (__builtin_isnan(float(x_[j]))) return classes_ + j;
    }
    constexpr int64_t kRun = 32 * kLanes;
    int64_t j = 0;
    while (j + kRun < classes_ && largest(x_ + j, kRun) < peak_) j += kRun;
    while (j + 1 < classes_ && float(x_[j]) < peak_) ++j;
    return j;
  }

  // The mean, over the classes that are not masked out, of each one's loss times its weight.
  float spread_loss(const float* weights) {
    weights_ = weights;
    // Unscaled, the sum would overflow where classes are masked by the lowest float.
    const float scale = 1.0f / classes_;
    const auto [count, mass, moment] =
        row_sums<3>(classes_, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
          const Vec x = first_lanes(shifted(load(x_ + j, lanes), peak_), lanes, -kInfinity);
          const Vec weight = weight_of(x, j, lanes);
          const Vec one = x == -kInfinity ? Vec{} : splat(1);
          return std::array<Vec, 3>{one, weight, x == -kInfinity ? Vec{} : weight * (x * scale)};
        });
    possible_ = count, mass_ = mass;
    return mass * logarithm(total_) / count - moment / (count * scale);
  }

  // Overwrites the logits. `dspread` is zero unless `spread_loss` was called.
  void become_gradient(float dloss, float dspread, float dlog_sum) {
    const float each = dspread / possible_, factor = (dloss + dlog_sum + each * mass_) / total_;
    const auto plain = [=](Vec x, int64_t, int64_t)
                           FLUXLET_INLINE_LAMBDA { return factor * exp(x); };
    if (dspread == 0) return overwrite(dloss, plain);
    overwrite(dloss, [&](Vec x, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      return factor * exp(x) - each * weight_of(x, j, lanes);
    });
  }

 private:
  Vec at(int64_t j) const { return splat(float(x_[j])); }

  FLUXLET_INLINE Vec weight_of(Vec x, int64_t j, int64_t lanes) const {
    return x == -kInfinity ? Vec{} : weights_ ? load(weights_ + j, lanes) : splat(1);
  }

  template <class Term>
  FLUXLET_INLINE void overwrite(float dloss, Term term) {
    T* const x = x_;
    const float peak = peak_;
    // The label's two terms nearly cancel, so they must not be rounded apart.
    const float chosen = label_ < 0 ? 0 : term(shifted(at(label_), peak), label_, 1)[0];
    for_each_vector(classes_, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      store(x + j, term(shifted(load(x + j, lanes), peak), j, lanes), lanes);
    });
    if (label_ >= 0) x[label_] = T(chosen - dloss);
  }

  T* x_;
  int64_t classes_, label_;
  float peak_, sum_, total_;
  const float* weights_ = nullptr;
  float possible_ = 1, mass_ = 0;
};

}  // namespace fluxlet
