// The one XLA custom call, which runs the kernel that its attributes name.
#include <algorithm>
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

ElementType element_type_of(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return ElementType::kBool;
    case ffi::S32:
      return ElementType::kInt32;
    case ffi::U32:
      return ElementType::kUint32;
    case ffi::F32:
      return ElementType::kFloat32;
    case ffi::BF16:
      return ElementType::kBFloat16;
    case ffi::F16:
      return ElementType::kFloat16;
    default:
      return ElementType::kOther;
  }
}

Ints ints_of(ffi::Span<const int64_t> span) { return {span.begin(), int64_t(span.size())}; }

Buffer buffer_of(const ffi::AnyBuffer& array) {
  return {true, element_type_of(array.element_type()), ints_of(array.dimensions()),
          array.untyped_data()};
}

// `present` has a "1" for each of the kernel's inputs that is among the operands, else a "0".
std::vector<Buffer> read_inputs(ffi::RemainingArgs operands, std::string_view present) {
  require(size_t(std::count(present.begin(), present.end(), '1')) == operands.size(),
          "`present` does not match the operands");
  std::vector<Buffer> inputs(present.size());
  for (size_t i = 0, operand = 0; i < inputs.size(); ++i) {
    if (present[i] == '1') inputs[i] = buffer_of(*operands.get<ffi::AnyBuffer>(operand++));
  }
  return inputs;
}

std::vector<Buffer> read_outputs(ffi::RemainingRets results) {
  std::vector<Buffer> outputs(results.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = buffer_of(*results.get<ffi::AnyBuffer>(i).value());
  }
  return outputs;
}

Option read_option(const ffi::Dictionary& all, const ffi::Dictionary::Iterator& at) {
  using Span = ffi::Span<const int64_t>;
  if (all.isa<bool>(at)) return {*at, *all.get<bool>(*at)};
  if (all.isa<int64_t>(at)) return {*at, *all.get<int64_t>(*at)};
  if (all.isa<double>(at)) return {*at, *all.get<double>(*at)};
  if (all.isa<std::string_view>(at)) return {*at, *all.get<std::string_view>(*at)};
  if (const auto span = all.get<Span>(*at); span.has_value()) return {*at, ints_of(*span)};
  throw ArgumentError("the option " + std::string(*at) + " has a type that no kernel takes");
}

std::vector<Option> read_options(const ffi::Dictionary& attributes) {
  std::vector<Option> options;
  options.reserve(attributes.size());
  for (auto at = attributes.begin(); at != attributes.end(); ++at) {
    options.push_back(read_option(attributes, at));
  }
  return options;
}

// The attributes are `kernel`, `present` and the kernel's options.
ffi::Error run(ffi::ThreadPool xla_pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
               ffi::Dictionary attributes) {
  std::string_view kernel;
  const auto in_kernel = [&](const char* what) {
    return "Fluxlet's kernel " + std::string(kernel) + ": " + what;
  };
  try {
    XlaThreadPool pool(xla_pool);
    Team team(pool);
    Arguments arguments = {{}, read_outputs(results), read_options(attributes)};
    const Call call(team, arguments);
    kernel = call.option<std::string_view>("kernel");
    arguments.inputs = read_inputs(operands, call.option<std::string_view>("present"));
    run_kernel(kernel, team, arguments);
    return ffi::Error::Success();
  } catch (const ArgumentError& error) {
    return ffi::Error::InvalidArgument(in_kernel(error.what()) +
                                       ". The kernels may have been built from another version "
                                       "than the Python: reinstall Fluxlet.");
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted,
            "Out of memory in Fluxlet's kernel " + std::string(kernel)};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(in_kernel(error.what()));
  }
}

}  // namespace

FLUXLET_EXPORT int fluxlet_calling_convention() { return kCallingConvention; }

FLUXLET_EXPORT XLA_FFI_Error* fluxlet_handler(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fluxlet_handler, run,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

}  // namespace fluxlet
