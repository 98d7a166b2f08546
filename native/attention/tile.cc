#include "attention/tile.h"

#include <algorithm>

#include "simd/math.h"

namespace fluxlet::attention {
namespace {

enum class Visible { kNone, kSome, kAll };

Visible visibility(const QueryBlock& block, Range keys) {
  const Broadcast<uint8_t>& mask = block.p.mask;
  if (!mask.data) return Visible::kAll;
  const int64_t rows = mask.query_step ? block.queries.size() : 1;
  const int64_t columns = mask.key_step ? keys.size() : 1;
  const uint8_t* first =
      mask.data + mask.offset(block.example, block.head, block.queries.begin, keys.begin);
  uint8_t any = 0, all = 1;
  for (int64_t i = 0; i < rows; ++i) {
    const uint8_t* row = first + i * mask.query_step;
    for (int64_t j = 0; j < columns; ++j) any |= row[j], all &= row[j];
  }
  return all ? Visible::kAll : any ? Visible::kSome : Visible::kNone;
}

// `_hashes` in ops/kernels/attention.py is the same function.
FLUXLET_INLINE BitVec hash(BitVec seeds, uint32_t key) {
  BitVec bits = seeds + key * 0x9e3779b9u;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

void scale(float* numbers, int64_t count, float factor) {
  for (int64_t j = 0; j < count; j += kLanes) store(numbers + j, load(numbers + j) * factor);
}

std::optional<bf16::Multiplier> multiplier_of(const Problem& p) {
  if (!p.instructions) return std::nullopt;
  return std::optional<bf16::Multiplier>(std::in_place, *p.instructions);
}

// Some keys' rows of k or v as floats: where they lie, or else a copy.
class KeyRows {
 public:
  KeyRows(const QueryBlock& block, Numbers rows, int64_t size, Range keys)
      : copy_(rows.as<float>() ? 0 : keys.size() * round_up(size, kLanes)) {
    const int64_t first = block.p.key_row(block.example, block.head, keys.begin) * size;
    const int64_t stored_step = block.p.key_heads * size;
    if (const float* floats = rows.as<float>()) {
      data = floats + first, step = {stored_step};
      return;
    }
    data = copy_, step = {round_up(size, kLanes)};
    rows.visit(
        [&](auto* all) { pack(all + first, stored_step, keys.size(), size, copy_, step[1]); });
  }

  const float* data;
  Stride step;

 private:
  const Scratch<> copy_;
};

}  // namespace

QueryBlock::QueryBlock(const Problem& problem, int64_t example, int64_t head, int64_t block)
    : p(problem),
      example(example),
      head(head),
      queries(nth_block(block, kTileQueries, p.queries)),
      width(round_up(queries.size(), p.instructions ? bf16::kSide : kLanes)),
      tiled(multiplier_of(p)),
      q_(room_for(p.size)) {
  transpose(p.q, p.size, q_);
  if (!tiled) scale(q_, p.size * width, p.scale);
}

void QueryBlock::transpose(Numbers rows, int64_t size, float* transposed) const {
  if (tiled) {
    return bf16::pack(query_rows(rows, size, true), bf16::Side::kRight, {0, queries.size()},
                      {0, size}, reinterpret_cast<bf16::Square*>(transposed));
  }
  rows.visit([&](auto* all) {
    pack_transposed(all + first_row() * size, p.heads * size, size, queries.size(), transposed,
                    width);
  });
}

bool QueryBlock::score(Range keys, float* tile) const {
  if (keys.end <= p.first_key(queries.begin)) return false;
  const Visible visible = visibility(*this, keys);
  if (visible == Visible::kNone) return false;
  project(p.k, p.size, keys, q_, tile);
  if (tiled) scale(tile, keys.size() * width, p.scale);
  if (p.bias.data) merge(p.bias, keys, tile, [](Vec score, Vec bias) { return score + bias; });
  if (visible == Visible::kSome) {
    merge(p.mask, keys, tile,
          [](Vec score, Vec on) { return on == 0 ? splat(-kInfinity) : score; });
  }
  if (keys.end > p.horizon(queries.begin)) hide_future(keys, tile);
  if (keys.begin < p.first_key(queries.end - 1)) hide_past(keys, tile);
  return true;
}

template <class T, class Merge>
void QueryBlock::merge(const Broadcast<T>& array, Range keys, float* tile, Merge merge) const {
  const T* first = array.data + array.offset(example, head, queries.begin, keys.begin);
  const int64_t count = keys.size();
  if (array.query_step == 0) {
    for (int64_t s = 0; s < count; ++s, tile += width) {
      const Vec value = splat(first[s * array.key_step]);
      for (int64_t j = 0; j < width; j += kLanes) store(tile + j, merge(load(tile + j), value));
    }
    return;
  }
  Scratch<> by_query(kTileSize), by_key(kTileSize);
  if (width >= queries.size() + kLanes) std::fill_n(by_key.data(), count * width, 0.f);
  for (int64_t i = 0; i < queries.size(); ++i) {
    const T* row = first + i * array.query_step;
    float* copy = by_query + i * kTileKeys;
    array.key_step ? std::copy_n(row, count, copy) : std::fill_n(copy, count, *row);
  }
  pack_transposed(by_query.data(), kTileKeys, count, queries.size(), by_key, width);
  for (int64_t j = 0; j < count * width; j += kLanes) {
    store(tile + j, merge(load(tile + j), load(by_key + j)));
  }
}

void QueryBlock::hide_future(Range keys, float* tile) const {
  for (int64_t key = keys.begin; key < keys.end; ++key, tile += width) {
    const int64_t blind = key + 1 - p.reach() - p.own_key(queries.begin);
    for (int64_t j = 0; j < blind; j += kLanes) {
      store(tile + j, lane_numbers() < int32_t(blind - j) ? splat(-kInfinity) : load(tile + j));
    }
  }
}

void QueryBlock::hide_past(Range keys, float* tile) const {
  for (int64_t key = keys.begin; key < keys.end; ++key, tile += width) {
    const int64_t seeing = key + p.window - p.own_key(queries.begin);
    for (int64_t j = 0; j < width; j += kLanes) {
      store(tile + j, lane_numbers() < int32_t(seeing - j) ? load(tile + j) : splat(-kInfinity));
    }
  }
}

void QueryBlock::drop(Range keys, float* tile) const {
  BitVec seeds[kTileQueries / kLanes] = {};
  std::memcpy(seeds, p.seeds + first_statistic(), queries.size() * sizeof(uint32_t));
  const Vec kept = splat(p.keep_factor);
  const uint32_t drop_below = p.drop_below;
  for (int64_t key = keys.begin; key < keys.end; ++key, tile += width) {
    for (int64_t j = 0; j < width; j += kLanes) {
      store(tile + j, hash(seeds[j / kLanes], key) < drop_below ? Vec{} : load(tile + j) * kept);
    }
  }
}

void QueryBlock::project(Numbers rows, int64_t size, Range keys, const float* transposed,
                         float* tile) const {
  if (tiled) {
    const auto* b = reinterpret_cast<const bf16::Square*>(transposed);
    return tiled->with_left(
        key_rows(rows, size, keys, true), keys.size(), size,
        {nullptr, b, bf16::squares(size), bf16::squares(width), tile, width, false});
  }
  const KeyRows a(*this, rows, size, keys);
  multiply(Product<Stride>{
      keys.size(), size, width, a.data, a.step, {1}, transposed, width, tile, {width}});
}

void QueryBlock::gather(Numbers rows, int64_t size, Range keys, const float* tile,
                        float* transposed) const {
  if (tiled) {
    alignas(64) BFloat16 rounded[kTileSize];
    bf16::Square b[kTileSize / bf16::kSide / bf16::kSide];
    tiled->round(tile, keys.size() * width, rounded);
    bf16::pack({rounded, false, {width}}, bf16::Side::kRight, {0, width}, {0, keys.size()}, b);
    return tiled->with_left(
        key_rows(rows, size, keys, false), size, keys.size(),
        {nullptr, b, bf16::squares(keys.size()), bf16::squares(width), transposed, width, true});
  }
  const KeyRows a(*this, rows, size, keys);
  multiply(Product<Stride>{
      size, keys.size(), width, a.data, {1}, a.step, tile, width, transposed, {width}, true});
}

void QueryBlock::write(const float* transposed, int64_t size, const float* factors, Numbers to,
                       bool accumulate) const {
  const int64_t padded = round_up(size, kLanes);
  Scratch<> rows(queries.size() * padded);
  pack_transposed(transposed, width, queries.size(), size, rows, padded);
  to.visit([&](auto* all) {
    for (int64_t i = 0; i < queries.size(); ++i) {
      auto* row = all + (first_row() + i * p.heads) * size;
      const float factor = factors ? factors[i] : p.scale;
      for_each_vector(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        const Vec value = load(rows + i * padded + j) * factor;
        store(row + j, accumulate ? value + load(row + j, lanes) : value, lanes);
      });
    }
  });
}

}  // namespace fluxlet::attention
