// The one XLA custom call, which runs the kernel that its attributes name.
#include <new>
#include <string>
#include <vector>

#include "kernel.h"
#include "simd/cpu.h"
#include "xla/ffi/api/ffi.h"

namespace fluxlet {
namespace {

namespace ffi = xla::ffi;

class XlaThreadPool : public ThreadPool {
 public:
  explicit XlaThreadPool(ffi::ThreadPool& pool) : pool_(pool) {}
  int64_t threads() const override { return pool_.num_threads(); }
  void schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }

 private:
  ffi::ThreadPool& pool_;
};

// `present` has a "1" for each of the kernel's inputs that is among the operands, else a "0".
ffi::Error run(ffi::ThreadPool xla_pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
               std::string_view kernel, std::string_view present, ffi::Span<const int64_t> ints,
               ffi::Span<const double> reals) {
  try {
    std::vector<const void*> inputs(present.size());
    std::vector<void*> outputs(results.size());
    for (size_t i = 0, operand = 0; i < inputs.size(); ++i) {
      if (present[i] == '1') inputs[i] = operands.get<ffi::AnyBuffer>(operand++)->untyped_data();
    }
    for (size_t i = 0; i < results.size(); ++i) {
      outputs[i] = results.get<ffi::AnyBuffer>(i).value()->untyped_data();
    }
    XlaThreadPool pool(xla_pool);
    Team team(pool);
    find_kernel(kernel)({team, inputs.data(), outputs.data(), ints.begin(), reals.begin()});
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted,
            "Out of memory in Fluxlet's kernel " + std::string(kernel)};
  } catch (const std::exception& error) {
    return ffi::Error::Internal("Fluxlet's kernel " + std::string(kernel) + ": " + error.what());
  }
}

}  // namespace

FLUXLET_EXPORT XLA_FFI_Error* fluxlet_handler(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(fluxlet_handler, run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<std::string_view>("present")
                                  .Attr<ffi::Span<const int64_t>>("ints")
                                  .Attr<ffi::Span<const double>>("reals"));

}  // namespace fluxlet
