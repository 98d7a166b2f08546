// Attention for one query at a time, as in decoding. Its time is that of reading the keys and
// values, so it takes neighbouring heads together, whose rows lie side by side, a vector's worth of
// keys at a time.
#include <algorithm>
#include <cfloat>

#include "attention/problem.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/math.h"

namespace fluxlet::attention {
namespace {

// Lane i is the sum of the lanes of `vectors[i]`, which are overwritten.
FLUXLET_INLINE Vec sums_of_lanes(Vec (&vectors)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  FLUXLET_UNROLL
  for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int left = kLanes >> round;
    FLUXLET_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      if (i >= left) break;
      const Vec a = vectors[i], b = vectors[i + left];
      vectors[i] = zip<0>(a, b, lanes) + zip<1>(a, b, lanes);
    }
  }
  return vectors[0];
}

// The products of `q` with `count` rows that lie `step` apart. Further lanes repeat the last.
template <class T>
FLUXLET_INLINE Vec dots(const float* q, int64_t size, const T* rows, int64_t step, int64_t count) {
  Vec sums[kLanes] = {};
  for_each_vector(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec factor = load(q + j, lanes);
    const T* row = rows + j;
    FLUXLET_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      sums[i] += factor * load(row, lanes);
      row += i + 1 < count ? step : 0;
    }
  });
  return sums_of_lanes(sums);
}

// Adds kVectors vectors of each of `count` rows, with their weights, to `y`.
template <int kVectors, class T>
FLUXLET_INLINE void add_weighted(const float* weights, const T* rows, int64_t step, int64_t count,
                                 int64_t lanes, float* y) {
  Vec sums[kVectors] = {};
  for (int64_t i = 0; i < count; ++i, rows += step) {
    if (weights[i] == 0) continue;  // So a hidden value may hold anything.
    FLUXLET_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += weights[i] * load(rows + v * kLanes, lanes);
  }
  FLUXLET_UNROLL
  for (int v = 0; v < kVectors; ++v, y += kLanes) store(y, load(y, lanes) + sums[v], lanes);
}

template <class T>
class Query {
 public:
  Query(const Problem& p, int64_t example, int64_t query, Range heads)
      : p_(p),
        example_(example),
        query_(query),
        heads_(heads),
        keys_(visible_keys()),
        padded_(round_up(keys_.size(), kLanes)),
        scores_(heads.size() * padded_),
        q_(heads.size() * p.size),
        y_(heads.size() * p.value_size) {}

  void attend(const Outputs& out) {
    fetch(p_.k.as<T>(), p_.size, keys_.begin);
    fetch(p_.v.as<T>(), p_.value_size, keys_.begin);
    const int64_t first_row = p_.query_row(example_, heads_.begin, query_);
    convert(p_.q.as<T>() + first_row * p_.size, heads_.size() * p_.size, q_.data());
    score();
    for (int64_t head = heads_.begin; head < heads_.end; ++head) softmax(head, out);
    mix();
    convert(y_.data(), heads_.size() * p_.value_size, out.y.as<T>() + first_row * p_.value_size);
  }

 private:
  bool visible(int64_t head, int64_t key) const {
    return !p_.mask.data || p_.mask.data[p_.mask.offset(example_, head, query_, key)];
  }

  // A cache's padding and its unused end cost one look at the mask for each key.
  Range visible_keys() const {
    Range keys = {p_.first_key(query_), std::max(p_.first_key(query_), p_.horizon(query_))};
    if (p_.mask.head_step != 0) return keys;
    while (keys.size() > 0 && !visible(0, keys.end - 1)) --keys.end;
    while (keys.size() > 0 && !visible(0, keys.begin)) ++keys.begin;
    return keys;
  }

  // Our heads' rows of k or v, for the block of keys that begins at `first`.
  void fetch(const T* rows, int64_t size, int64_t first) const {
    const int64_t begin = p_.key_row(example_, heads_.begin, 0) * size;
    const int64_t end = (p_.key_row(example_, heads_.end - 1, 0) + 1) * size;
    for (int64_t key = first; key < std::min(first + kLanes, keys_.end); ++key) {
      const T* row = rows + key * p_.key_heads * size;
      for (int64_t j = begin; j < end; j += 64 / sizeof(T)) __builtin_prefetch(row + j, 0, 2);
    }
  }

  // Calls visit(head, keys, the first's row of `rows`, their scores), where `rows` is k or v.
  template <class Visit>
  FLUXLET_INLINE void for_each_block(const T* rows, int64_t size, Visit visit) {
    for (int64_t key = keys_.begin; key < keys_.end; key += kLanes) {
      fetch(rows, size, key + kLanes);
      for (int64_t head = heads_.begin; head < heads_.end; ++head) {
        visit(head, Range{key, std::min(key + kLanes, keys_.end)},
              rows + p_.key_row(example_, head, key) * size, scores_of(head) + (key - keys_.begin));
      }
    }
  }

  float* scores_of(int64_t head) const { return scores_ + (head - heads_.begin) * padded_; }

  void score() {
    const int64_t size = p_.size, step = p_.key_heads * size;
    for_each_block(p_.k.as<T>(), size, [&](int64_t head, Range keys, const T* k, float* scores) {
      const Vec products = dots(q_ + (head - heads_.begin) * size, size, k, step, keys.size());
      store(scores, first_lanes(products * p_.scale, keys.size(), -kInfinity));
      if (const float* bias = p_.bias.data) {
        bias += p_.bias.offset(example_, head, query_, keys.begin);
        for (int64_t i = 0; i < keys.size(); ++i) scores[i] += bias[i * p_.bias.key_step];
      }
      if (const uint8_t* mask = p_.mask.data) {
        mask += p_.mask.offset(example_, head, query_, keys.begin);
        for (int64_t i = 0; i < keys.size(); ++i) {
          if (!mask[i * p_.mask.key_step]) scores[i] = -kInfinity;
        }
      }
    });
  }

  void softmax(int64_t head, const Outputs& out) {
    float* scores = scores_of(head);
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

  void mix() {
    const int64_t size = p_.value_size, step = p_.key_heads * size;
    std::fill_n(y_.data(), heads_.size() * size, 0.f);
    for_each_block(p_.v.as<T>(), size, [&](int64_t head, Range keys, const T* v, float* weights) {
      float* y = y_ + (head - heads_.begin) * size;
      int64_t j = 0;
      for (; j + 4 * kLanes <= size; j += 4 * kLanes) {
        add_weighted<4>(weights, v + j, step, keys.size(), kLanes, y + j);
      }
      for (; j < size; j += kLanes) {
        add_weighted<1>(weights, v + j, step, keys.size(), size - j, y + j);
      }
    });
  }

  const Problem& p_;
  const int64_t example_, query_;
  const Range heads_, keys_;
  const int64_t padded_;
  Scratch<> scores_, q_, y_;
};

}  // namespace

void attend_one_by_one(Team& team, const Problem& p, const Outputs& out) {
  team.keep_helpers();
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
