// The part of libfabric's binary interface that kps uses, so that the build needs no headers.
// libfabric only ever appends to its structures. Those that it allocates are therefore declared up
// to the last field that is needed. tests/engine/libfabric_test.cc compares them with its headers.
#pragma once

#include <sys/types.h>

#include <cstdint>

namespace kps::ofi {

// To a program that asks for less, EFA only imitates reads on some cards.
constexpr uint32_t kVersion = 1 << 16 | 18;

constexpr uint64_t kMessages = 1 << 1, kRma = 1 << 2, kRead = 1 << 8, kReceive = 1 << 10,
                   kSend = 1 << 11, kRemoteRead = 1 << 12, kRemoteCommunication = 1ull << 52;
constexpr uint64_t kNumericHost = 1ull << 55, kSource = 1ull << 57;
constexpr uint64_t kContext = 1ull << 59, kContext2 = 1ull << 52;
constexpr int kMrLocal = 1 << 2, kMrVirtualAddress = 1 << 4, kMrAllocated = 1 << 5,
              kMrProviderKey = 1 << 6;
constexpr int kReliableDatagrams = 3, kThreadPerDomain = 3, kManualProgress = 2,
              kManagedResources = 2, kTable = 2;
constexpr int kMessageFormat = 2, kNoWait = 0, kWaitFd = 3, kGetWait = 5, kEnable = 6;
constexpr int kErrorAvailable = 259;
constexpr uint64_t kAnyPeer = -1;

using Unused = void*;

struct Context {
  void* providers_own[8];
};

struct EndpointAttributes {
  int type;
  uint32_t protocol;
};

struct DomainAttributes {
  Unused domain;
  char* name;
  int threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode;
  size_t mr_key_size;
};

struct FabricAttributes {
  Unused fabric;
  char *name, *prov_name;
};

struct Info {
  Info* next;
  uint64_t caps, mode;
  uint32_t addr_format;
  size_t src_addrlen, dest_addrlen;
  Unused src_addr, dest_addr, handle, tx_attr, rx_attr;
  EndpointAttributes* ep_attr;
  DomainAttributes* domain_attr;
  FabricAttributes* fabric_attr;
};

struct AddressesAttributes {
  int type, rx_ctx_bits;
  size_t count, ep_per_node;
  Unused name, map_addr;
  uint64_t flags;
};

struct QueueAttributes {
  size_t size;
  uint64_t flags;
  int format, wait_obj, signaling_vector, wait_cond;
  Unused wait_set;
};

struct QueueEntry {
  void* op_context;
  uint64_t flags;
  size_t len;
};

struct QueueError {
  void* op_context;
  uint64_t unused[6];
  int err, prov_errno;
  void* err_data;
  size_t err_data_size;
  uint64_t src_addr;  // Since 1.20.
};

// Every object begins with this.
struct Id {
  struct Calls {
    size_t size;
    int (*close)(Id*);
    int (*bind)(Id*, Id* other, uint64_t flags);
    int (*control)(Id*, int command, void* argument);
  };
  size_t fclass;
  Unused context;
  Calls* ops;
};

struct Registration {
  Id id;
  void* mem_desc;
  uint64_t key;
};

struct Addresses {
  struct Calls {
    size_t size;
    int (*insert)(Addresses*, const void* names, size_t count, uint64_t* numbers, uint64_t flags,
                  Unused);
  };
  Id id;
  Calls* ops;
};

struct Queue {
  struct Calls {
    size_t size;
    ssize_t (*read)(Queue*, void* entries, size_t count);
    Unused readfrom;
    ssize_t (*readerr)(Queue*, QueueError*, uint64_t flags);
  };
  Id id;
  Calls* ops;
};

struct Endpoint {
  struct Naming {
    size_t size;
    Unused setname;
    int (*getname)(Id*, void* name, size_t* size);
  };
  struct Messages {
    size_t size;
    ssize_t (*recv)(Endpoint*, void* to, size_t size, void* mem_desc, uint64_t peer, void* context);
    Unused recvv, recvmsg;
    ssize_t (*send)(Endpoint*, const void* from, size_t size, void* mem_desc, uint64_t peer,
                    void* context);
  };
  struct Rma {
    size_t size;
    ssize_t (*read)(Endpoint*, void* to, size_t size, void* mem_desc, uint64_t peer, uint64_t from,
                    uint64_t key, void* context);
  };
  Id id;
  Unused ops;
  Naming* cm;
  Messages* msg;
  Rma* rma;
};

struct Domain {
  struct Calls {
    size_t size;
    int (*av_open)(Domain*, AddressesAttributes*, Addresses**, Unused);
    int (*cq_open)(Domain*, QueueAttributes*, Queue**, Unused);
    int (*endpoint)(Domain*, Info*, Endpoint**, Unused);
  };
  struct Memory {
    size_t size;
    int (*reg)(Id*, const void* data, size_t size, uint64_t access, uint64_t offset, uint64_t key,
               uint64_t flags, Registration**, Unused);
  };
  Id id;
  Calls* ops;
  Memory* mr;
};

struct Fabric {
  struct Calls {
    size_t size;
    int (*domain)(Fabric*, Info*, Domain**, Unused);
    Unused passive_ep, eq_open, wait_open;
    int (*trywait)(Fabric*, Id** queues, int count);
  };
  Id id;
  Calls* ops;
};

struct Library {
  int (*fi_getinfo)(uint32_t version, const char* node, const char* service, uint64_t flags,
                    const Info* hints, Info** found);
  Info* (*fi_dupinfo)(const Info*);
  void (*fi_freeinfo)(Info*);
  int (*fi_fabric)(FabricAttributes*, Fabric**, Unused);
  const char* (*fi_strerror)(int code);
  uint32_t (*fi_version)();
};

// Loads it on the first call. Throws if it is not there.
const Library& library();

}  // namespace kps::ofi
