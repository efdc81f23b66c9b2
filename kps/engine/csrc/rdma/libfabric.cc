#include "rdma/libfabric.h"

#include <dlfcn.h>

#include <csignal>

#include "base/failure.h"

namespace kps::ofi {
namespace {

// As it loads, Debian's libfabric takes over SIGINT, SIGTERM and the signals of a crash.
void* open_and_keep_signals(const char* name) {
  struct sigaction before[SIGSYS];
  for (int number = 1; number < SIGSYS; ++number) sigaction(number, nullptr, &before[number]);
  void* const handle = dlopen(name, RTLD_NOW);
  for (int number = 1; number < SIGSYS; ++number) sigaction(number, &before[number], nullptr);
  return handle;
}

Library load() {
  void* const handle = open_and_keep_signals("libfabric.so.1");
  Library loaded;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(handle ? dlsym(handle, name) : 0);
    if (function) return;
    throw Failure(KPS_CONFIG,
                  text("RDMA needs libfabric, which does not load (", dlerror(),
                       ").\n  Install it with `apt-get install libfabric1 ibverbs-providers` or "
                       "`dnf install libfabric`, or add its folder to LD_LIBRARY_PATH."));
  };
  find(loaded.fi_getinfo, "fi_getinfo");
  find(loaded.fi_dupinfo, "fi_dupinfo");
  find(loaded.fi_freeinfo, "fi_freeinfo");
  find(loaded.fi_fabric, "fi_fabric");
  find(loaded.fi_strerror, "fi_strerror");
  find(loaded.fi_version, "fi_version");
  return loaded;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

}  // namespace kps::ofi
