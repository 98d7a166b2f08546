// The general product. A thread takes one block of c, and copies the panels that it needs into its
// own cache as it goes, so threads share nothing and never wait for each other. Bands of a pass by
// those panels, so a and c are read in the order of memory.
#include "dense/matmul.h"
#include "gemm/blocks.h"
#include "gemm/product.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

// So many panels of b, of this depth, stay in the L2 cache beside a band of a.
constexpr int64_t kSpanColumns = 256, kSpanDepth = 256;
// So many rows of a transposed a are whole cache lines.
constexpr int64_t kBandRows = 8 * kTileRows;
// A block repeats the copy of b, and its sums should stay in the L3 cache.
constexpr int64_t kBlockRows = 576, kBlockColumns = 1024;
// A small c with a long sum, such as a narrow layer's weight gradient, is shared out by depth.
constexpr int64_t kPartDepth = 512, kMostParts = 32, kMostPartialSums = 1 << 18;

int64_t depth_parts(const Matmul& m) {
  if (m.is_deep) return parts_of_deep_product(m.depth, m.rows * m.columns);
  if (!m.a_transposed) return 1;
  return std::min({m.depth / kPartDepth, kMostParts, kMostPartialSums / (m.rows * m.columns)});
}

ProductBlocks choose_blocks(const Matmul& m, int64_t threads) {
  const int64_t unit = m.a_transposed ? kLanes : kTileRows;
  ProductBlocks blocks = {Pieces::of_size(m.rows, kBlockRows, unit),
                          Pieces::of_size(m.columns, kBlockColumns, kPanel),
                          Pieces(m.depth, depth_parts(m))};
  // Several blocks for each thread even out a late start. A cut across the rows repeats the copy
  // of b, and one across the columns the reading of a.
  while (threads > 1 && blocks.count() < 4 * threads) {
    const int64_t height = blocks.rows.largest(), width = blocks.columns.largest();
    const bool enough = blocks.count() % threads == 0;
    const int64_t least = enough ? 192 : 24;
    if (width > kPanel && width >= std::max(std::min(height, kSpanColumns + 1), least)) {
      blocks.columns = Pieces(m.columns, 2 * blocks.columns.count(), kPanel);
    } else if (height >= least) {
      blocks.rows = Pieces(m.rows, 2 * blocks.rows.count(), unit);
    } else {
      break;
    }
  }
  // The same number of blocks for each thread, or some would stand idle through the last round.
  if (blocks.count() % threads != 0 && blocks.rows.count() > threads) {
    blocks.rows = Pieces(m.rows, round_up(blocks.rows.count(), threads), unit);
  }
  return blocks;
}

// The part of b that is packed at one time.
struct Span {
  Range depth, columns;
};

void pack_panels(const Matmul& m, Span span, float* panels) {
  const Range depth = span.depth, columns = span.columns;
  m.b.visit([&](const auto* b) {
    if (!m.b_transposed)
      return pack_strips<kPanel>(b, m.columns, depth, columns, panels, kPanelGap);
    for (int64_t j = columns.begin; j < columns.end; j += kPanel) {
      pack_transposed(b + j * m.depth + depth.begin, m.depth, depth.size(),
                      std::min(kPanel, columns.end - j),
                      panels + (j - columns.begin) / kPanel * panel_step(depth.size()), kPanel);
    }
  });
}

// Widened rows lie a cache line further apart than they must, to fall into different sets.
int64_t widened_step(int64_t depth) { return round_up(depth, 16) + 16; }

// The rows of each tile, side by side at each depth. A vector may reach past them into what is
// written next, so tiles lie a vector further apart than they must.
int64_t tile_step(int64_t depth) { return depth * kTileRows + kLanes; }

template <class T>
void pack_tiles(const T* a, int64_t step, Range rows, Range depth, float* tiles) {
  constexpr int64_t kRowsAhead = 8;
  const int64_t next_tile = tile_step(depth.size()), height = rows.size();
  const bool is_inner = height == kBandRows && rows.end + kLanes <= step;
  for (int64_t k = depth.begin; k < depth.end; ++k, tiles += kTileRows) {
    const T* from = a + k * step + rows.begin;
    const T* ahead = a + std::min(k + kRowsAhead, depth.end - 1) * step + rows.begin;
    for (int64_t i = 0; i < height; i += 16) __builtin_prefetch(ahead + i);
    const auto copy = [&](int64_t count, int64_t readable) FLUXLET_INLINE_LAMBDA {
      for (int64_t t = 0; t * kTileRows < count; ++t) {
        for (int64_t i = 0; i < kTileRows && t * kTileRows + i < count; i += kLanes) {
          const int64_t row = t * kTileRows + i;
          store(tiles + t * next_tile + i, load(from + row, readable - row));
        }
      }
    };
    is_inner ? copy(kBandRows, kBandRows + kLanes) : copy(height, step - rows.begin);
  }
}

// Multiplies by these rows of a: where they lie, or else from `copy`. `p` has everything else.
void multiply_band(const Matmul& m, Range rows, Range depth, float* copy, Product<Stride> p) {
  p.rows = rows.size(), p.a = copy, p.a_depth = {1};
  if (m.a_transposed) {
    m.a.visit([&](const auto* a) { pack_tiles(a, m.rows, rows, depth, copy); });
    p.a_rows = {1}, p.a_depth = {kTileRows};
    return multiply_across(p, tile_step(depth.size()));
  }
  const Numbers first = m.a + (rows.begin * m.depth + depth.begin);
  if (const float* floats = first.as<float>()) {
    p.a = floats, p.a_rows = {m.depth};
  } else {
    p.a_rows = {widened_step(depth.size())};
    first.visit([&](const auto* a) { pack(a, m.depth, p.rows, p.depth, copy, p.a_rows.step); });
  }
  // One narrow panel has taller tiles.
  p.columns < kPanel ? multiply(p) : multiply_across(p, p.a_rows[kTileRows]);
}

void sum_panel_rows(const float* panel, int64_t depth, int64_t columns, bool adds, float* sums) {
  Vec totals[kPanelVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    FLUXLET_UNROLL
    for (int64_t v = 0; v < kPanelVectors; ++v) {
      if (v * kLanes < columns) totals[v] += load(panel + k * kPanel + v * kLanes);
    }
  }
  for_each_vector(columns, [&](int64_t j, int64_t lanes) {
    store(sums + j, totals[j / kLanes] + (adds ? load(sums + j, lanes) : Vec{}), lanes);
  });
}

class Block {
 public:
  Block(const Matmul& m, Range rows, Range columns, Range part)
      : m_(m),
        rows_(rows),
        columns_(columns),
        part_(part),
        depths_(Pieces::of_size(part.size(), kSpanDepth, kLanes)),
        widths_(Pieces::of_size(columns.size(), kSpanColumns, kPanel)),
        c_(m.c.numbers.as<float>()),
        sums_step_(c_ ? m.columns : widened_step(widths_.largest())),
        panels_(panel_step(depths_.largest()) * ceil_div(widths_.largest(), kPanel)),
        band_(kBandRows * widened_step(depths_.largest())),
        sums_(c_ ? 0 : (depths_.count() > 1 ? rows.size() : kBandRows) * sums_step_) {}

  void multiply() {
    for (int64_t j = 0; j < widths_.count(); ++j) {
      for (int64_t k = 0; k < depths_.count(); ++k) {
        const Span span = {depths_[k] + part_.begin, widths_[j] + columns_.begin};
        pack_panels(m_, span, panels_);
        if (m_.b_sums && rows_.begin == 0) sum_b(span);
        multiply_span(span);
      }
    }
  }

 private:
  void sum_b(Span span) const {
    const int64_t depth = span.depth.size(), width = span.columns.size();
    for (int64_t j = 0; j < width; j += kPanel) {
      sum_panel_rows(panels_ + j / kPanel * panel_step(depth), depth, std::min(kPanel, width - j),
                     span.depth.begin > part_.begin, m_.b_sums + span.columns.begin + j);
    }
  }

  float* sums_of(Range band, Range columns) const {
    if (c_) return c_ + band.begin * m_.columns + columns.begin;
    return sums_ + (depths_.count() > 1 ? band.begin - rows_.begin : 0) * sums_step_;
  }

  void multiply_span(Span span) {
    const bool is_last = span.depth.end == part_.end;
    const bool tiles_finish = c_ && m_.c.activation <= Activation::kRelu;
    Product<Stride> p = {};
    p.depth = span.depth.size(), p.columns = span.columns.size();
    p.b = panels_, p.b_step = kPanel, p.c_rows = {sums_step_};
    p.accumulate = span.depth.begin > part_.begin || m_.c.adds;
    if (is_last && tiles_finish) {
      const Epilogue epilogue = {m_.c.bias, m_.c.activation == Activation::kRelu};
      p.epilogue = epilogue.from_column(span.columns.begin);
    }
    for (int64_t row = rows_.begin; row < rows_.end; row += kBandRows) {
      const Range band = {row, std::min(row + kBandRows, rows_.end)};
      p.c = sums_of(band, span.columns);
      multiply_band(m_, band, span.depth, band_, p);
      if (is_last && !tiles_finish) m_.c.finish(p.c, sums_step_, band, span.columns);
    }
  }

  const Matmul& m_;
  const Range rows_, columns_, part_;
  const Pieces depths_, widths_;
  float* const c_;  // Null unless the result is float, and so can hold its own sums.
  const int64_t sums_step_;
  const Scratch<> panels_, band_, sums_;
};

}  // namespace

void multiply_in_blocks(Team& team, const Matmul& m) {
  const int64_t work = m.rows * m.depth * round_up(m.columns, kLanes) / kLanes;
  const ProductBlocks blocks = choose_blocks(m, threads_for(team, work));
  multiply_blocks(team, work, m, blocks,
                  [](const Matmul& part, Range rows, Range columns, Range depth) {
                    Block(part, rows, columns, depth).multiply();
                  });
}

}  // namespace fluxlet
