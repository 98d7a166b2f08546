#include <string>

#include "tests/harness.h"
#include "tests/windows.h"

namespace fluxlet::testing {
namespace {

void expect_refusal(std::string_view kernel, const std::vector<Given>& inputs,
                    const std::vector<Shape>& outputs, const Options& options,
                    std::string_view part) {
  std::string message = "no error";
  try {
    run(kernel, inputs, outputs, options);
  } catch (const ArgumentError& error) {
    message = error.what();
  }
  expect(message.find(part) != std::string::npos, message + ", not " + std::string(part));
}

FLUXLET_TEST(arrays_must_have_the_type_and_shape_that_a_kernel_expects) {
  const Floats x = normal(6);
  const Shape all = {2, 3}, each = {2};
  const std::vector<int32_t> labels = {0, 1};
  const std::vector<uint32_t> unsigned_labels = {0, 1};
  const auto refused = [&](const Given& logits, const Given& given, const Shape& losses,
                           std::string_view part) {
    expect_refusal("cross_entropy", {logits, given}, {losses, each, each}, {}, part);
  };
  refused({x, all}, {unsigned_labels, each}, each, "input 1 must be int32[2], but is uint32[2]");
  refused({x, {3, 2}}, {labels, each}, each, "input 1 must be int32[3], but is int32[2]");
  refused({x, all}, {labels, each}, {1}, "output 0 must be float32[2], but is float32[1]");
  refused({x, all}, Given(), each, "input 1 is missing");
  refused({normal(1), {}}, {labels, each}, each, "has no axis");
  expect_refusal("cross_entropy", {Given(x, all), Given(labels, each)}, {each}, {},
                 "output 1 is missing");
  expect_refusal("crossed_entropy", {}, {}, {}, "no such kernel");
}

FLUXLET_TEST(options_must_have_the_name_and_type_that_a_kernel_expects) {
  const Floats numbers = normal(4);
  const Shape square = {2, 2};
  const Given x(numbers, square);
  const auto refused = [&](const Option& option, std::string_view part) {
    expect_refusal("dense", {x, x}, {square}, {{"transposed", false}, {"slopes", false}, option},
                   part);
  };
  refused({"activate", true}, "the option activation is missing");
  refused({"activation", int64_t{1}}, "the option activation has the wrong type");
  refused({"activation", std::string_view("elu")}, "no activation named elu");
}

FLUXLET_TEST(a_filter_must_match_its_window_and_groups) {
  const Floats numbers = normal(4);
  const Shape shape = {1, 1, 1, 2, 2};
  const Given array(numbers, shape);
  const auto refused = [&](int64_t kernel, int64_t groups, std::string_view part) {
    const WindowOptions window({make_axis(1, 1), make_axis(1, 1), make_axis(2, kernel)});
    expect_refusal("direct_conv_dx", {array, array}, {shape},
                   window.with({{"groups", groups}, {"flip", false}}), part);
  };
  refused(1, 0, "the groups must divide");
  refused(1, 2, "the filter must be");
  refused(2, 1, "the filter must be");
}

}  // namespace
}  // namespace fluxlet::testing
