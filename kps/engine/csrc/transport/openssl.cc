#include "transport/openssl.h"

#include <dlfcn.h>

#include "base/failure.h"

namespace kps::openssl {
namespace {

Library load() {
  void* handle = dlopen("libssl.so.3", RTLD_NOW);
  if (!handle) handle = dlopen("libssl.so.1.1", RTLD_NOW);
  const auto find = [&](const char* name) {
    if (void* found = handle ? dlsym(handle, name) : nullptr) return found;
    throw Failure(KPS_CONFIG, text("KPS_ENCRYPT needs OpenSSL 3 or 1.1.1, but ", dlerror(),
                                   ".\n  Install libssl3, which Python's ssl module also uses."));
  };
  Library loaded;
#define KPS_FIND(result, name, ...) \
  loaded.name = reinterpret_cast<decltype(loaded.name)>(find(#name));
  KPS_OPENSSL_FUNCTIONS(KPS_FIND)
#undef KPS_FIND
  return loaded;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

std::string last_error() {
  const char* reason = library().ERR_reason_error_string(library().ERR_get_error());
  return reason ? reason : "no reason given";
}

void require(bool holds) {
  if (!holds) throw Failure(KPS_CONFIG, text("OpenSSL cannot start TLS 1.3: ", last_error(), "."));
}

}  // namespace kps::openssl
