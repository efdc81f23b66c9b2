#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/memory.h"
#include "rdma/libfabric.h"

namespace kps {

// One libfabric endpoint with one stretch of registered memory, which peers may read and none may
// write. Any one thread at a time may use it.
class Endpoint {
 public:
  // What a peer needs to read that memory, and so a secret.
  struct Access {
    std::string provider, name;
    uint64_t key = 0, base = 0;

    template <class Io>
    void fields(Io& io) {
      io(provider, name, key, base);
    }
  };
  struct Remote {
    uint64_t number, key, base;
  };
  struct Completion {
    ofi::Context* context;
    std::string error;
  };

  // It is on the device that has the address `ip`, or else on the first. Throws a failure that
  // names the fix.
  Endpoint(const std::string& ip, Bytes memory);

  const std::string& provider() const { return access_.provider; }
  std::string device() const { return info_->domain_attr->name; }
  const Access& access() const { return access_; }
  Remote meet(const Access& theirs);

  // Begins to read into a piece of its memory, unless it is too busy. A refusal is thrown as a
  // std::runtime_error.
  bool read(const Bytes& to, const Remote& from, uint64_t offset, ofi::Context* context);
  // Some providers serve the peers' reads only during this call.
  std::optional<Completion> next_completion();

  // Readable when there is work to do. Some providers have none.
  const Fd& wake_up() const { return wake_up_; }
  bool may_sleep();

 private:
  struct Close {
    void operator()(void* object) const;
  };
  template <typename Object>
  using Owned = std::unique_ptr<Object, Close>;

  void open_queue();

  const Bytes memory_;
  const std::shared_ptr<ofi::Info> info_;
  Owned<ofi::Fabric> fabric_;
  Owned<ofi::Domain> domain_;
  Owned<ofi::Registration> registration_;
  Owned<ofi::Addresses> addresses_;
  Owned<ofi::Queue> queue_;
  Owned<ofi::Endpoint> endpoint_;
  Fd wake_up_;
  Access access_;
};

}  // namespace kps
