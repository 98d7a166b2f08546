#include "parallel/rehearsal.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <mutex>
#include <string>
#include <utility>

#include "simd/cpu.h"

namespace fluxlet {
namespace {

std::atomic<int64_t> pretended_threads{0}, cost_of_clock{0};
std::mutex log_mutex;
std::string log_lines;

int64_t processor_time() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

// Reading the clock is a system call, which takes as long as a small item of a loop.
int64_t time_to_read_clock() {
  int64_t least = INT64_MAX;
  for (int i = 0; i < 100; ++i) {
    const int64_t start = processor_time();
    least = std::min(least, processor_time() - start);
  }
  return least;
}

}  // namespace

bool Rehearsal::wanted() { return pretended_threads > 0; }
int64_t Rehearsal::threads() const { return pretended_threads; }

int64_t Rehearsal::lap() {
  const int64_t start = std::exchange(last_, processor_time());
  return std::max<int64_t>(last_ - start - cost_of_clock, 0);
}

bool Rehearsal::take_over(int64_t count, const void* body, Invoke invoke) {
  std::vector<int64_t>& items = loops_.emplace_back(count);
  serial_ += lap();
  for (int64_t item = 0; item < count; ++item) invoke(body, item), items[item] = lap();
  return true;
}

void Rehearsal::log(std::string_view kernel) {
  serial_ += lap();
  const std::lock_guard lock(log_mutex);
  log_lines += "[\"" + std::string(kernel) + "\"," + std::to_string(serial_) + ",[";
  for (const std::vector<int64_t>& items : loops_) {
    log_lines += &items == loops_.data() ? "[" : ",[";
    for (const int64_t time : items) log_lines += std::to_string(time) + ",";
    log_lines.back() = ']';
  }
  log_lines += "]]\n";
}

// From now on kernels are rehearsed for `threads`, or with 0 run as usual. Returns the log since
// the last call, which is valid until the next.
FLUXLET_EXPORT const char* fluxlet_rehearse(int threads) {
  static std::string finished;
  const std::lock_guard lock(log_mutex);
  cost_of_clock = time_to_read_clock();
  pretended_threads = threads;
  finished = std::exchange(log_lines, {});
  return finished.c_str();
}

}  // namespace fluxlet
