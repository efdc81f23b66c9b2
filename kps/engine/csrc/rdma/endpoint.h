#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/fd.h"
#include "base/memory.h"
#include "rdma/libfabric.h"

namespace kps {

uint64_t random_bits();

// One libfabric endpoint with one stretch of registered memory, which peers may read and none may
// write. Any one thread at a time may use it.
class Endpoint {
 public:
  // What a peer needs to read that memory, and so a secret.
  struct Access {
    std::string version, provider;
    uint32_t protocol = 0;
    std::string name;
    uint64_t key = 0, base = 0;

    template <class Io>
    void fields(Io& io) {
      io(version, provider, protocol, name, key, base);
    }
  };
  struct Remote {
    uint64_t number, key, base;
  };
  // Gets the size of a message that was received. The error is empty if all went well.
  using OnDone = std::function<void(uint64_t size, const std::string& error)>;

  // It is on the device that has the address `ip`, or else on the first. Throws a failure that
  // names the fix.
  Endpoint(const std::string& who, const std::string& ip, Bytes memory);

  std::string provider() const;
  std::string device() const { return info_->domain_attr->name; }
  const Access& access() const { return access_; }
  std::optional<Remote> meet(const Access& theirs);  // Nothing if that is of another kind.

  // These begin to work on a piece of its memory, or return false if it is too busy. `on_done` is
  // called in `progress`, or at once if the provider refuses.
  bool send(const Bytes& message, const Remote& to, OnDone on_done);
  bool receive(const Bytes& buffer, OnDone on_done);
  bool read(const Bytes& to, const Remote& from, uint64_t offset, OnDone on_done);
  // Returns whether anything was completed. Some providers move data only during this call.
  bool progress();

  // Readable when there is work to do. Some providers have none.
  const Fd& wake_up() const { return wake_up_; }
  bool may_sleep();

 private:
  struct Close {
    void operator()(void* object) const;
  };
  template <typename Object>
  using Owned = std::unique_ptr<Object, Close>;

  struct Operation : ofi::Context {
    OnDone on_done;
  };

  void require(int status, const char* step) const;
  // `make` gets the place for the new object, and returns libfabric's status.
  template <typename Object, typename Make>
  void open(Owned<Object>& owned, const char* step, Make make);
  void open_queue();
  template <typename Post>
  bool begin(OnDone on_done, Post post);
  void finish(void* context, uint64_t size, const std::string& error);

  const std::string who_;
  const Bytes memory_;
  std::unordered_map<void*, std::unique_ptr<Operation>> operations_;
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
