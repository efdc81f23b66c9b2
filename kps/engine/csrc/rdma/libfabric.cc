#include "rdma/libfabric.h"

#include <dlfcn.h>

#include <csignal>
#include <cstdlib>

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
  // Before Linux 5.13, a fork would otherwise take pages from under the card, and EFA would abort.
  setenv("RDMAV_FORK_SAFE", "1", /*replace=*/0);
  // kps registers no memory that can be freed, so nothing need hook the process's allocator.
  setenv("FI_MR_CACHE_MONITOR", "disabled", /*replace=*/0);
  // This sizes the queue of completions, of which kps has few at a time. The default takes 16 MiB
  // of locked memory for each endpoint, and is more than soft-RoCE allows.
  setenv("FI_UNIVERSE_SIZE", "120", /*replace=*/0);
  // libfabric would take an empty one to mean that no provider will do.
  if (const char* asked = std::getenv("FI_PROVIDER"); asked && !*asked) unsetenv("FI_PROVIDER");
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
