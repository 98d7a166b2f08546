#include <cmath>

#include "tests/harness.h"
#include "tests/windows.h"

namespace fluxlet::testing {
namespace {

void check(int64_t batch, int64_t channels, const Window& window) {
  const bool count_padding = between(0, 1);
  const int64_t pixels = batch * volume(window, &Axis::output), y_size = pixels * channels;
  const int64_t x_size = batch * volume(window, &Axis::input) * channels;
  Floats x = normal(x_size);
  for (float& value : x) value = std::round(2 * value);  // So that maxima tie.
  const Floats dy = normal(y_size);

  Doubles counts(pixels, count_padding ? volume(window, &Axis::kernel) : 0);
  for_each_pair(window, batch, [&](int64_t, int64_t to, int64_t) { counts[to] += !count_padding; });
  Doubles maxima(y_size, -INFINITY), means(y_size), max_dx(x_size), mean_dx(x_size);
  std::vector<int64_t> winners(y_size);
  for_each_pair(window, batch, [&](int64_t from, int64_t to, int64_t) {
    for (int64_t i = from * channels, o = to * channels; o < (to + 1) * channels; ++i, ++o) {
      if (x[i] > maxima[o]) maxima[o] = x[i], winners[o] = i;
      means[o] += x[i] / counts[to];
      mean_dx[i] += dy[o] / counts[to];
    }
  });
  for (int64_t o = 0; o < y_size; ++o) max_dx[winners[o]] += dy[o];

  const WindowOptions window_options(window);
  const Options options = window_options.with({{"count_padding", count_padding}});
  const Shape x_shape = shape_of(batch, window, &Axis::input, channels);
  const Shape y_shape = shape_of(batch, window, &Axis::output, channels);
  const Given given_x(x, x_shape), given_dy(dy, y_shape);
  expect_close(run("max_pool", {given_x}, {y_shape}, options)[0], maxima, "maxima");
  expect_close(run("mean_pool", {given_x}, {y_shape}, options)[0], means, "means");
  expect_close(run("max_pool_gradient", {given_dy, given_x}, {x_shape}, options)[0], max_dx,
               "max dx");
  expect_close(run("mean_pool_gradient", {given_dy}, {x_shape}, options)[0], mean_dx, "mean dx");
}

FLUXLET_TEST(pooling_of_random_shapes) {
  for (int i = 0; i < 80; ++i) check(between(1, 3), between(1, 40), random_window(1));
}

FLUXLET_TEST(pooling_of_few_channels_in_windows_that_tile) {
  for (int i = 0; i < 80; ++i) {
    const int64_t size = between(1, 4), before = between(0, size - 1);
    const Axis axis = make_axis(size * between(1, 9) - before, size, size, 1, before, 0);
    check(between(1, 2), between(1, 17), {make_axis(1, 1), axis, axis});
  }
}

FLUXLET_TEST(pooling_on_many_threads) {
  for (const Axis axis : {make_axis(40, 2, 2), make_axis(41, 2, 2), make_axis(40, 3, 2, 1, 1, 1)}) {
    check(1, 130, {make_axis(1, 1), axis, axis});
    check(20, 6, {make_axis(1, 1), axis, axis});
  }
}

}  // namespace
}  // namespace fluxlet::testing
