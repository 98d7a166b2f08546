#include "window.h"

namespace fluxlet {

Window read_window(const Call& call, const Shape& x, const Shape& y) {
  const int64_t rank = x.rank() - 2;
  require(rank >= 1 && rank <= 3 && y.rank() == x.rank() && y[0] == x[0],
          "x and y must share their batch, and have one to three axes between it and the channels");
  const auto per_axis = [&](std::string_view name) {
    const Ints option = call.option<Ints>(name);
    require(option.count == rank, "a window's options must have an entry for each axis");
    return option.data;
  };
  const int64_t *sizes = per_axis("window"), *strides = per_axis("stride");
  const int64_t *dilations = per_axis("dilation"), *before = per_axis("padding_before");
  Window window;
  window.fill({1, 1, 1, 1, 1, 0});
  for (int64_t i = 0; i < rank; ++i) {
    require(sizes[i] > 0 && strides[i] > 0 && dilations[i] > 0,
            "a window's sizes, strides and dilations must be positive");
    window[3 - rank + i] = {x[1 + i], y[1 + i], sizes[i], strides[i], dilations[i], before[i]};
  }
  return window;
}

}  // namespace fluxlet
