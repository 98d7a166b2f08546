// Max and mean pooling and their gradients, vectorised across channels.
// Options: `count_padding` and those of a window.
#include "kernel.h"
#include "parallel/range.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/half.h"
#include "window.h"

namespace fluxlet {
namespace {

// The part of one window that is not padding.
struct Patch {
  int64_t first;  // The offset of its first pixel in x.
  int64_t slices, rows, columns;
  int64_t slice_step, row_step, column_step;

  // Calls visit(offset, number) for each pixel, in row-major order.
  template <class Visit>
  FLUXLET_INLINE void for_each(Visit visit) const {
    int32_t number = 0;
    for (int64_t i = 0; i < slices; ++i) {
      for (int64_t j = 0; j < rows; ++j) {
        const int64_t row = first + i * slice_step + j * row_step;
        for (int64_t k = 0; k < columns; ++k) visit(row + k * column_step, number++);
      }
    }
  }
};

struct Pooling {
  int64_t batch, channels;
  bool count_padding;
  Window axes;

  Pooling(const Call& call, const Shape& x, const Shape& y)
      : batch(x[0]),
        channels(x[-1]),
        count_padding(call.option<bool>("count_padding")),
        axes(read_window(call, x, y)) {
    require(y[-1] == channels, "x and y must have the same channels");
  }

  int64_t rows_per_image() const { return axes[0].output * axes[1].output; }
  int64_t work() const {
    return 4 * batch * volume(axes, &Axis::output) * volume(axes, &Axis::kernel) *
           ceil_div(channels, kLanes);
  }
  float divisor(const Patch& patch) const {
    return count_padding ? volume(axes, &Axis::kernel) : patch.slices * patch.rows * patch.columns;
  }

  static Range covered(const Axis& axis, int64_t output) {
    const int64_t start = output * axis.stride - axis.before;
    return {std::max<int64_t>(start, 0), std::min(start + axis.kernel, axis.input)};
  }

  // The outputs of a row before this one have a whole vector to their right, in y and in x.
  int64_t roomy_columns() const {
    const Axis& w = axes[2];
    const int64_t spare = (kLanes - 1) / channels, room = w.input + w.before - w.kernel - spare;
    return channels >= kLanes || room < 0 ? 0 : std::min(w.output - spare, room / w.stride + 1);
  }

  // Calls visit(patch, offset in y, lanes) for each vector of `lanes` channels in `rows` of y.
  // Part of a vector is slow to store. So if `may_overrun`, because the pixels to the right will be
  // written afterwards, fewer channels than lanes are given as a whole vector.
  template <class Visit>
  FLUXLET_INLINE void for_each_output(Range rows, Range some_channels, bool may_overrun,
                                      Visit visit) const {
    const int64_t roomy = may_overrun ? roomy_columns() : 0;
    const Axis d = axes[0], h = axes[1], w = axes[2];
    const int64_t pitch = channels, row_step = w.input * pitch, slice_step = h.input * row_step;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      int64_t image = row;
      const Range down = covered(h, take_digit(image, h.output));
      const Range deep = covered(d, take_digit(image, d.output));
      const int64_t corner = (image * d.input + deep.begin) * slice_step + down.begin * row_step;
      for (int64_t column = 0; column < w.output; ++column) {
        const Range across = covered(w, column);
        const auto visit_all = [&](int64_t slices, int64_t height,
                                   int64_t width) FLUXLET_INLINE_LAMBDA {
          for (int64_t c = some_channels.begin; c < some_channels.end; c += kLanes) {
            visit(Patch{corner + across.begin * pitch + c, slices, height, width, slice_step,
                        row_step, pitch},
                  (row * w.output + column) * pitch + c,
                  column < roomy ? kLanes : some_channels.end - c);
          }
        };
        // With constant sizes, the loops over the commonest windows unroll.
        const int64_t square = deep.size() == 1 && down.size() == across.size() ? down.size() : 0;
        square == 2   ? visit_all(1, 2, 2)
        : square == 3 ? visit_all(1, 3, 3)
                      : visit_all(deep.size(), down.size(), across.size());
      }
    }
  }
};

// Sets each vector of y to reduce(patch, lanes).
template <class T, class Reduce>
void pool(Team& team, const Pooling& pooling, T* y, Reduce reduce) {
  const Pieces rows(pooling.batch * pooling.rows_per_image(), 8 * team.threads());
  share(team, pooling.work(), rows.count(), [&](int64_t item) {
    pooling.for_each_output(
        rows[item], {0, pooling.channels}, true,
        [=](const Patch& patch, int64_t at, int64_t lanes)
            FLUXLET_INLINE_LAMBDA { store(y + at, reduce(patch, lanes), lanes); });
  });
}

// Adds portion(patch, dy, lanes)(number) to each pixel of each patch. An item has whole images of
// its channels to itself, since windows may overlap. In half precision it sums an image in float,
// and then rounds it.
template <class T, class Portion>
void spread(Team& team, const Pooling& pooling, const T* dy, T* dx, Portion portion) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  bool overlapping = false, tiled = true;
  for (const Axis& axis : pooling.axes) {
    overlapping |= axis.kernel > axis.stride;
    tiled &= axis.kernel == axis.stride && axis.output * axis.stride - axis.before >= axis.input;
  }
  const int64_t pixels = volume(pooling.axes, &Axis::input), pitch = pooling.channels;
  const Pieces images(pooling.batch, 8 * team.threads());
  const Pieces channels(pitch, team.threads() / images.count(), 16);
  share(team, pooling.work(), images.count() * channels.count(), [&](int64_t item) {
    const Range some_channels = channels[take_digit(item, channels.count())];
    const bool all_channels = channels.count() == 1;
    const Scratch<> room(kFloat ? 0 : pixels * pitch);
    for (int64_t image = images[item].begin; image < images[item].end; ++image) {
      const int64_t origin = image * pixels * pitch;
      float* sums = kFloat ? Numbers(dx + origin).as<float>() : room.data();
      const auto for_each_run = [&](auto visit) {
        if (all_channels) return visit(0, pixels * pitch);
        for (int64_t i = 0; i < pixels; ++i)
          visit(i * pitch + some_channels.begin, some_channels.size());
      };
      if (!tiled)
        for_each_run([&](int64_t at, int64_t count) { std::fill_n(sums + at, count, 0.f); });
      const Range rows{image * pooling.rows_per_image(), (image + 1) * pooling.rows_per_image()};
      pooling.for_each_output(
          rows, some_channels, tiled,
          [=](const Patch& patch, int64_t at, int64_t lanes) FLUXLET_INLINE_LAMBDA {
            const auto portion_of = portion(patch, load(dy + at, lanes), lanes);
            patch.for_each([&](int64_t offset, int32_t number) FLUXLET_INLINE_LAMBDA {
              float* sum = sums + (offset - origin);
              store(sum, (overlapping ? load(sum, lanes) : Vec{}) + portion_of(number), lanes);
            });
          });
      if (!kFloat)
        for_each_run(
            [&](int64_t at, int64_t count) { convert(sums + at, count, dx + origin + at); });
    }
  });
}

// A NaN beats any number, and nothing beats its equal.
FLUXLET_INLINE auto beats(Vec value, Vec best) { return ~(value <= best) & (best == best); }

// x -> y
FLUXLET_KERNEL(max_pool, float, BFloat16, Float16) {
  const Shape x_shape = call.input_shape(0), y_shape = call.output_shape(0);
  const Pooling pooling(call, x_shape, y_shape);
  pool(call.team, pooling, call.output<T>(0, y_shape),
       [x = call.input<T>(0, x_shape)](const Patch& patch, int64_t lanes) FLUXLET_INLINE_LAMBDA {
         Vec best = splat(-__builtin_inff());
         patch.for_each([&](int64_t offset, int32_t) FLUXLET_INLINE_LAMBDA {
           const Vec value = load(x + offset, lanes);
           best = value == value ? larger(value, best) : value;
         });
         return best;
       });
}

// dy, x -> dx
FLUXLET_KERNEL(max_pool_gradient, float, BFloat16, Float16) {
  const Shape y_shape = call.input_shape(0), x_shape = call.output_shape(0);
  const Pooling pooling(call, x_shape, y_shape);
  spread(call.team, pooling, call.input<T>(0, y_shape), call.output<T>(0, x_shape),
         [x = call.input<T>(1, x_shape)](const Patch& patch, Vec dy, int64_t lanes)
             FLUXLET_INLINE_LAMBDA {
               Vec best = splat(-__builtin_inff());
               IntVec winner{};
               patch.for_each([&](int64_t offset, int32_t number) FLUXLET_INLINE_LAMBDA {
                 const Vec value = load(x + offset, lanes);
                 const auto wins = beats(value, best);
                 best = wins ? value : best, winner = wins ? number + IntVec{} : winner;
               });
               return [=](int32_t number) { return winner == number ? dy : Vec{}; };
             });
}

// x -> y
FLUXLET_KERNEL(mean_pool, float, BFloat16, Float16) {
  const Shape x_shape = call.input_shape(0), y_shape = call.output_shape(0);
  const Pooling pooling(call, x_shape, y_shape);
  pool(call.team, pooling, call.output<T>(0, y_shape),
       [&, x = call.input<T>(0, x_shape)](const Patch& patch, int64_t lanes) FLUXLET_INLINE_LAMBDA {
         // In runs, or the last pixels of a large window would be lost beside the total.
         constexpr int32_t kRun = 256;
         Vec total{}, run{};
         patch.for_each([&](int64_t offset, int32_t number) FLUXLET_INLINE_LAMBDA {
           run += load(x + offset, lanes);
           if ((number & (kRun - 1)) == kRun - 1) total += run, run = Vec{};
         });
         return (total + run) / pooling.divisor(patch);
       });
}

// dy -> dx
FLUXLET_KERNEL(mean_pool_gradient, float, BFloat16, Float16) {
  const Shape y_shape = call.input_shape(0), x_shape = call.output_shape(0);
  const Pooling pooling(call, x_shape, y_shape);
  spread(call.team, pooling, call.input<T>(0, y_shape), call.output<T>(0, x_shape),
         [&](const Patch& patch, Vec dy, int64_t) FLUXLET_INLINE_LAMBDA {
           return [each = dy / pooling.divisor(patch)](int32_t) { return each; };
         });
}

}  // namespace
}  // namespace fluxlet
