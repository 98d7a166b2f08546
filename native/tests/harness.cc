#include "tests/harness.h"

#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

#include "simd/cpu.h"

namespace fluxlet::testing {
namespace {

class QueuePool : public ThreadPool {
 public:
  explicit QueuePool(int64_t threads) {
    for (int64_t i = 0; i < threads; ++i) workers_.emplace_back([this] { serve(); });
  }
  ~QueuePool() override {
    for (size_t i = 0; i < workers_.size(); ++i) QueuePool::schedule(nullptr);
    for (std::thread& worker : workers_) worker.join();
  }
  int64_t threads() const override { return workers_.size(); }
  void schedule(std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ready_.notify_one();
  }

 private:
  void serve() {
    while (const std::function<void()> task = next()) task();
  }
  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [this] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> workers_;
};

std::mt19937 generator;

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> by_name;
  return by_name;
}

}  // namespace

int64_t between(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

Floats normal(int64_t count) {
  std::normal_distribution<float> distribution;
  Floats numbers(count);
  for (float& number : numbers) number = distribution(generator);
  return numbers;
}

ThreadPool& pool_of(int64_t threads) {
  static QueuePool one(1), two(2), eight(8);
  return threads == 1 ? one : threads == 2 ? two : eight;
}

void run_into(std::string_view kernel, int64_t threads, const std::vector<Given>& inputs,
              const std::vector<Given>& outputs, const Options& options) {
  Arguments arguments = {{}, {}, options};
  for (const Given& input : inputs) arguments.inputs.push_back(input.buffer());
  for (const Given& output : outputs) arguments.outputs.push_back(output.buffer());
  Team team(pool_of(threads));
  run_kernel(kernel, team, arguments);
}

std::vector<Floats> run(std::string_view kernel, const std::vector<Given>& inputs,
                        const std::vector<Shape>& shapes, const Options& options) {
  std::vector<Floats> first;
  for (const int64_t threads : {1, 2, 8}) {
    std::vector<Floats> outputs;
    std::vector<Given> given;
    for (const Shape& shape : shapes)
      given.emplace_back(outputs.emplace_back(shape.size(), NAN), shape);
    run_into(kernel, threads, inputs, given, options);
    if (threads == 1) first = outputs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const size_t bytes = outputs[i].size() * sizeof(float);
      expect(bytes == 0 || std::memcmp(outputs[i].data(), first[i].data(), bytes) == 0,
             std::string(kernel) + " depends on the number of threads");
    }
  }
  return first;
}

void expect(bool condition, std::string_view what) {
  if (!condition) throw std::runtime_error(std::string(what));
}

void expect_close(const Floats& actual, const Doubles& expected, std::string_view what) {
  expect(actual.size() == expected.size(), std::string(what) + " has the wrong size");
  double scale = 0;
  for (const double value : expected) scale = std::max(scale, std::abs(value));
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= 2e-5 * scale) continue;
    expect(false, std::string(what) + "[" + std::to_string(i) + "] is " +
                      std::to_string(actual[i]) + ", not " + std::to_string(expected[i]));
  }
}

bool register_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

}  // namespace fluxlet::testing

// FLUXLET_ISA names what this program was built for. The check cannot wait for main: the kernels
// register themselves before that, already with their own instructions.
__attribute__((constructor(101))) static void skip_unless_supported() {
  constexpr int kSkipped = 77;
  const char* isa = std::getenv("FLUXLET_ISA");
  if (isa && !fluxlet_cpu_supports(isa)) std::_Exit(kSkipped);
}

// Optionally takes part of a test's name.
int main(int argc, char** argv) {
  using namespace fluxlet::testing;
  int passed = 0, failed = 0;
  for (const auto& [name, body] : tests()) {
    if (argc > 1 && name.find(argv[1]) == std::string::npos) continue;
    generator.seed(0);
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("%s: %s\n", name.c_str(), error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
