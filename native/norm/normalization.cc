#include "norm/normalization.h"

#include "simd/gates.h"

namespace fluxlet {
namespace {

// Small enough to live in registers. The smooth activations share their loops, since a branch is
// nothing beside an exponential.
template <class T, bool kSmooth>
struct View {
  const T* x;
  const float *mean, *scale, *bias;
  Activation activation;

  static T* typed(Numbers numbers) { return numbers.as<T>(); }

  FLUXLET_INLINE Vec centred(int64_t i, int64_t j, int64_t lanes) const {
    return read(x + i, lanes) - load(mean + j);
  }
  FLUXLET_INLINE Vec affine(Vec centred, int64_t j) const {
    return centred * load(scale + j) + load(bias + j);
  }
  FLUXLET_INLINE Gate gate(Vec input) const {
    if (activation == Activation::kSwish) return swish_gate(input);
    return activation == Activation::kGeluErf ? gelu_erf_gate(input) : gelu_tanh_gate(input);
  }
  FLUXLET_INLINE Vec activated(Vec centred, int64_t j) const {
    const Vec input = affine(centred, j);
    if (kSmooth) return input * gate(input).value;
    return activation == Activation::kRelu ? relu(input) : input;
  }
  FLUXLET_INLINE Vec passed(Vec dy, Vec centred, int64_t j) const {
    if (!kSmooth)
      return activation == Activation::kRelu ? (affine(centred, j) <= 0 ? Vec{} : dy) : dy;
    const Vec input = affine(centred, j);
    const Gate open = gate(input);
    return dy * (open.value + input * open.slope);
  }
};

}  // namespace

void sum_offsets(const Channels& channels, Numbers x, const Repeated& centre, double* totals) {
  x.visit([&](const auto* all) {
    channels.sum<2>(totals, [all, centres = centre.data()](int64_t i, int64_t j, int64_t lanes)
                                FLUXLET_INLINE_LAMBDA {
                                  const Vec offset = read(all + i, lanes) - load(centres + j);
                                  return std::array<Vec, 2>{offset, offset * offset};
                                });
  });
}

template <class Visit>
void Normalization::with_view(Visit visit) const {
  x_.visit([&](auto* x) {
    using T = std::remove_pointer_t<decltype(x)>;
    activation_ > Activation::kRelu ? visit(View<T, true>{x, mean_, scale_, bias_, activation_})
                                    : visit(View<T, false>{x, mean_, scale_, bias_, activation_});
  });
}

void Normalization::apply(Numbers y) const {
  with_view([&](auto n) {
    channels_.for_each([n, to = n.typed(y)](int64_t i, int64_t j, int64_t lanes)
                           FLUXLET_INLINE_LAMBDA {
                             write(to + i, n.activated(n.centred(i, j, lanes), j), lanes);
                           });
  });
}

void Normalization::sum_gradients(Numbers dy, double* totals) const {
  with_view([&](auto n) {
    channels_.sum<2>(totals, [n, from = n.typed(dy)](int64_t i, int64_t j,
                                                     int64_t lanes) FLUXLET_INLINE_LAMBDA {
      const Vec centred = n.centred(i, j, lanes), g = n.passed(read(from + i, lanes), centred, j);
      return std::array<Vec, 2>{g * centred, g};
    });
  });
}

void Normalization::pull_back(Numbers dy, const Repeated& shift, const Repeated& slope,
                              Numbers dx) const {
  const float *shifts = shift, *slopes = slope;
  with_view([&](auto n) {
    channels_.for_each([n, shifts, slopes, from = n.typed(dy), to = n.typed(dx)](
                           int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      const Vec centred = n.centred(i, j, lanes), g = n.passed(read(from + i, lanes), centred, j);
      write(to + i, g * load(n.scale + j) - load(shifts + j) - centred * load(slopes + j), lanes);
    });
  });
}

}  // namespace fluxlet
