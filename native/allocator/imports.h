// Redirecting the calls that loaded ELF libraries make to a function of another library.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

namespace fluxlet {

class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& library) : base_(library.dlpi_addr) {
    for (int i = 0; i < library.dlpi_phnum; ++i) {
      const Elf64_Phdr& segment = library.dlpi_phdr[i];
      const uintptr_t start = base_ + segment.p_vaddr;
      if (segment.p_type == PT_GNU_RELRO) {
        read_only_begin_ = page_of(start), read_only_end_ = page_of(start + segment.p_memsz);
      }
      if (segment.p_type != PT_DYNAMIC) continue;
      for (const Elf64_Dyn* entry = at<Elf64_Dyn>(start); entry->d_tag != DT_NULL; ++entry) {
        if (uint64_t(entry->d_tag) < DT_NUM) dynamic_[entry->d_tag] = entry->d_un.d_val;
      }
    }
  }

  bool redirect(const char* name, void* replacement) const {
    // Anything but the usual layout, with addresses already relocated, is left alone.
    if (dynamic_[DT_PLTREL] != DT_RELA || dynamic_[DT_JMPREL] < base_) return false;
    for (size_t i = 0; i < dynamic_[DT_PLTRELSZ] / sizeof(Elf64_Rela); ++i) {
      const Elf64_Rela& import = at<Elf64_Rela>(dynamic_[DT_JMPREL])[i];
      const Elf64_Sym& symbol = at<Elf64_Sym>(dynamic_[DT_SYMTAB])[ELF64_R_SYM(import.r_info)];
      if (std::strcmp(at<char>(dynamic_[DT_STRTAB]) + symbol.st_name, name) == 0) {
        return overwrite(base_ + import.r_offset, replacement);
      }
    }
    return false;
  }

 private:
  template <class T>
  static T* at(uintptr_t address) {
    return reinterpret_cast<T*>(address);
  }
  static uintptr_t page_of(uintptr_t address) { return address & -uintptr_t(getpagesize()); }

  bool overwrite(uintptr_t slot, void* value) const {
    const bool read_only = slot >= read_only_begin_ && slot < read_only_end_;
    if (read_only && mprotect(at<void>(page_of(slot)), 1, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n(at<void*>(slot), value, __ATOMIC_SEQ_CST);
    if (read_only) mprotect(at<void>(page_of(slot)), 1, PROT_READ);
    return true;
  }

  uintptr_t base_, read_only_begin_ = 0, read_only_end_ = 0, dynamic_[DT_NUM] = {};
};

// In each library whose path contains `part`. Returns whether any of them imports `name`.
inline bool redirect_import(const char* part, const char* name, void* replacement) {
  struct Request {
    const char *part, *name;
    void* replacement;
    bool done;
  } request{part, name, replacement, false};
  const auto visit = [](dl_phdr_info* library, size_t, void* data) {
    Request& r = *static_cast<Request*>(data);
    if (std::strstr(library->dlpi_name, r.part))
      r.done |= LoadedLibrary(*library).redirect(r.name, r.replacement);
    return 0;
  };
  dl_iterate_phdr(visit, &request);
  return request.done;
}

}  // namespace fluxlet
