// Attention for one query at a time, as in decoding. Its time is that of reading the keys and
// values, so it takes neighbouring heads together, whose rows lie side by side.
#include <algorithm>
#include <cfloat>

#include "attention/problem.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/math.h"

namespace fluxlet::attention {
namespace {

template <class T>
class Query {
 public:
  Query(const Problem& p, int64_t example, int64_t query, Range heads)
      : p_(p),
        example_(example),
        query_(query),
        heads_(heads),
        keys_(last_visible_key() + 1),
        padded_(round_up(keys_, kLanes)),
        scores_(heads.size() * padded_),
        q_(heads.size() * p.size),
        y_(heads.size() * p.value_size) {}

  void attend(const Outputs& out) {
    const int64_t first_row = p_.query_row(example_, heads_.begin, query_);
    convert(p_.q.as<T>() + first_row * p_.size, heads_.size() * p_.size, q_.data());
    std::fill_n(y_.data(), heads_.size() * p_.value_size, 0.f);
    std::fill_n(scores_.data(), heads_.size() * padded_, -kInfinity);
    for_each_visible(p_.k.as<T>(), p_.size,
                     [&](int64_t head, int64_t key, const T* k, float& score) {
                       score = dot(q_ + (head - heads_.begin) * p_.size, k, p_.size) * p_.scale;
                       if (p_.bias.data)
                         score += p_.bias.data[p_.bias.offset(example_, head, query_, key)];
                     });
    for (int64_t head = heads_.begin; head < heads_.end; ++head) softmax(head, out);
    const int64_t size = p_.value_size;
    for_each_visible(p_.v.as<T>(), size, [&](int64_t head, int64_t, const T* v, float weight) {
      float* y = y_ + (head - heads_.begin) * size;
      for_each_vector(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        store(y + j, load(y + j, lanes) + weight * load(v + j, lanes), lanes);
      });
    });
    convert(y_.data(), heads_.size() * size, out.y.as<T>() + first_row * size);
  }

 private:
  bool visible(int64_t head, int64_t key) const {
    return !p_.mask.data || p_.mask.data[p_.mask.offset(example_, head, query_, key)];
  }

  // The unused end of a cache costs one look at the mask for each key.
  int64_t last_visible_key() const {
    int64_t key = p_.horizon(query_) - 1;
    while (key >= 0 && p_.mask.head_step == 0 && !visible(0, key)) --key;
    return key;
  }

  // Calls visit(head, key, its row of `rows`, its score), where `rows` is k or v.
  template <class Visit>
  FLUXLET_INLINE void for_each_visible(const T* rows, int64_t size, Visit visit) {
    constexpr int64_t kKeysAhead = 4;
    const int64_t group = p_.group(), first_row = p_.key_row(example_, heads_.begin, 0);
    const int64_t first_member = heads_.begin % group;
    for (int64_t key = p_.first_key(query_); key < keys_; ++key) {
      const T* row = rows + (first_row + key * p_.key_heads) * size;
      const int64_t ahead = std::min(kKeysAhead, keys_ - 1 - key) * p_.key_heads * size;
      int64_t member = first_member;
      for (int64_t head = heads_.begin; head < heads_.end; ++head) {
        for (int64_t j = 0; j < size; j += 16) __builtin_prefetch(row + ahead + j);
        float& score = scores_[(head - heads_.begin) * padded_ + key];
        if (visible(head, key)) visit(head, key, row, score);
        if (++member == group) member = 0, row += size;
      }
    }
  }

  void softmax(int64_t head, const Outputs& out) {
    float* scores = scores_ + (head - heads_.begin) * padded_;
    Vec peaks = splat(-FLT_MAX), totals = {};
    for (int64_t j = 0; j < padded_; j += kLanes) peaks = larger(load(scores + j), peaks);
    const float peak = largest_lane(peaks);
    for (int64_t j = 0; j < padded_; j += kLanes) {
      store(scores + j, exp(load(scores + j) - peak));
      totals += load(scores + j);
    }
    const float total = sum_of_lanes(totals), share = total == 0 ? 0 : 1 / total;
    for (int64_t j = 0; j < padded_; j += kLanes) store(scores + j, load(scores + j) * share);
    out.peaks[p_.statistic(example_, head, query_)] = peak;
    out.shares[p_.statistic(example_, head, query_)] = share;
  }

  const Problem& p_;
  const int64_t example_, query_;
  const Range heads_;
  const int64_t keys_, padded_;
  Scratch<> scores_, q_, y_;
};

}  // namespace

void attend_one_by_one(Team& team, const Problem& p, const Outputs& out) {
  const int64_t rows = p.examples * p.queries;
  const Pieces heads(p.heads, ceil_div(threads_for(team, p.work()), rows));
  share(team, p.work(), rows * heads.count(), [&](int64_t item) {
    const Range some_heads = heads[take_digit(item, heads.count())];
    const int64_t query = take_digit(item, p.queries);
    p.k.visit([&](auto* k) {
      Query<std::remove_pointer_t<decltype(k)>>(p, item, query, some_heads).attend(out);
    });
  });
}

}  // namespace fluxlet::attention
