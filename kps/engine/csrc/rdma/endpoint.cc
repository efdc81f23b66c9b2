#include "rdma/endpoint.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <random>

#include "base/failure.h"

namespace kps {
namespace {

// Not every provider can open and close objects on several threads at once.
std::recursive_mutex& setup_mutex = *new std::recursive_mutex;

std::string described(ssize_t status) { return ofi::library().fi_strerror(-status); }

std::string version() {
  const uint32_t number = ofi::library().fi_version();
  return text("libfabric ", number >> 16, ".", number & 0xffff);
}

// "verbs" of "verbs;ofi_rxm"
std::string provider_of(const ofi::Info& info) {
  const std::string name = info.fabric_attr->prov_name;
  return name.substr(0, name.find(';'));
}

// libfabric would fall back to sockets. So a provider with no card must be asked for by name.
bool is_wanted(const ofi::Info& info) {
  // The first imitates reads with datagrams, and the second leaves flow control to its caller.
  const ofi::FabricAttributes& fabric = *info.fabric_attr;
  if (std::strstr(fabric.prov_name, "ofi_rxd") || std::strstr(fabric.name, "efa-direct"))
    return false;
  const char* const asked = std::getenv("FI_PROVIDER");
  const std::string provider = provider_of(info);
  return provider == "verbs" || provider == "efa" || (asked && *asked != '^');
}

std::shared_ptr<ofi::Info> find_device(const std::string& ip) {
  const ofi::Library& lib = ofi::library();
  const std::lock_guard lock(setup_mutex);
  const std::shared_ptr<ofi::Info> hints(lib.fi_dupinfo(nullptr), lib.fi_freeinfo);
  hints->caps = ofi::kMessages | ofi::kSend | ofi::kReceive | ofi::kRma | ofi::kRead |
                ofi::kRemoteRead | ofi::kRemoteCommunication;
  hints->mode = ofi::kContext | ofi::kContext2;
  hints->domain_attr->resource_mgmt = ofi::kManagedResources;
  hints->ep_attr->type = ofi::kReliableDatagrams;
  hints->domain_attr->threading = ofi::kThreadPerDomain;
  hints->domain_attr->data_progress = ofi::kManualProgress;
  hints->domain_attr->mr_mode =
      ofi::kMrLocal | ofi::kMrVirtualAddress | ofi::kMrAllocated | ofi::kMrProviderKey;
  for (const std::string& source : {ip, std::string()}) {
    ofi::Info* first = nullptr;
    lib.fi_getinfo(std::min(ofi::kVersion, lib.fi_version()),
                   source.empty() ? nullptr : source.c_str(), nullptr,
                   source.empty() ? 0 : ofi::kSource | ofi::kNumericHost, hints.get(), &first);
    const std::shared_ptr<ofi::Info> all(first, lib.fi_freeinfo);
    for (ofi::Info* info = first; info; info = info->next) {
      if (is_wanted(*info)) return {all, info};
    }
  }
  std::string chosen;
  for (const char* name : {"FI_PROVIDER", "FI_VERBS_IFACE", "FI_EFA_IFACE"}) {
    if (const char* value = std::getenv(name)) chosen += text(" with ", name, "=", value);
  }
  throw Failure(
      KPS_CONFIG,
      text(version(), " finds no RDMA device", chosen, ".\n  ",
           chosen.empty() ? "" : "Correct that, or unset it. ",
           "A card needs its driver (ibverbs-providers), an IP address on its interface, and in a "
           "container `--device /dev/infiniband`. `fi_info` then lists verbs or efa."));
}

// Locked memory can run out in any step. With a limit of 0, the kernel says EPERM.
std::string advice(int status) {
  if (status == -EMFILE) return "Raise `ulimit -n`, or lower KPS_THREADS.";
  rlimit locked;
  getrlimit(RLIMIT_MEMLOCK, &locked);
  if ((status != -ENOMEM && status != -EPERM) || locked.rlim_cur == RLIM_INFINITY) {
    return "FI_LOG_LEVEL=warn makes libfabric say more.";
  }
  return text("This process may lock only ", locked.rlim_cur >> 10,
              " KiB of memory. Lift that with `ulimit -l unlimited`, Docker's `--ulimit "
              "memlock=-1`, or the capability IPC_LOCK.");
}

uint64_t random_key(size_t bytes) {
  return random_bits() >> 8 * (8 - std::clamp<size_t>(bytes, 1, 8));
}

}  // namespace

uint64_t random_bits() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

void Endpoint::Close::operator()(void* object) const {
  const std::lock_guard lock(setup_mutex);
  ofi::Id* const id = static_cast<ofi::Id*>(object);
  id->ops->close(id);
}

void Endpoint::require(int status, const char* step) const {
  if (status == 0) return;
  throw Failure(KPS_CONFIG, text("RDMA cannot ", step, " on ", who_, " (", described(status),
                                 ").\n  ", advice(status)));
}

template <typename Object, typename Make>
void Endpoint::open(Owned<Object>& owned, const char* step, Make make) {
  Object* made = nullptr;
  require(make(&made), step);
  owned.reset(made);
}

Endpoint::Endpoint(const std::string& who, const std::string& ip, Bytes memory)
    : who_(who), memory_(std::move(memory)), info_(find_device(ip)) {
  const std::lock_guard lock(setup_mutex);
  ofi::Info* const info = info_.get();
  open(fabric_, "open its fabric",
       [&](auto made) { return ofi::library().fi_fabric(info->fabric_attr, made, nullptr); });
  open(domain_, "open its device",
       [&](auto made) { return fabric_->ops->domain(fabric_.get(), info, made, nullptr); });
  open(registration_, "register its memory", [&](auto made) {
    return domain_->mr->reg(&domain_->id, memory_.data(), memory_.size(),
                            ofi::kSend | ofi::kReceive | ofi::kRead | ofi::kRemoteRead, 0,
                            random_key(info->domain_attr->mr_key_size), 0, made, nullptr);
  });
  ofi::AddressesAttributes table{};
  table.type = ofi::kTable;
  open(addresses_, "make its list of peers",
       [&](auto made) { return domain_->ops->av_open(domain_.get(), &table, made, nullptr); });
  open_queue();
  open(endpoint_, "open its endpoint",
       [&](auto made) { return domain_->ops->endpoint(domain_.get(), info, made, nullptr); });
  ofi::Id* const id = &endpoint_->id;
  require(id->ops->bind(id, &addresses_->id, 0), "open its endpoint");
  require(id->ops->bind(id, &queue_->id, ofi::kSend | ofi::kReceive), "open its endpoint");
  require(id->ops->control(id, ofi::kEnable, nullptr), "start its endpoint");

  char name[256];
  size_t size = sizeof name;
  require(endpoint_->cm->getname(id, name, &size), "learn its address");
  const bool by_address = info->domain_attr->mr_mode & ofi::kMrVirtualAddress;
  access_ = {version(),
             info->fabric_attr->prov_name,
             info->ep_attr->protocol,
             std::string(name, size),
             registration_->key,
             by_address ? reinterpret_cast<uint64_t>(memory_.data()) : 0};
}

void Endpoint::open_queue() {
  ofi::QueueAttributes wanted{};
  wanted.format = ofi::kMessageFormat;
  open(queue_, "make its queue", [&](auto made) {
    wanted.wait_obj = ofi::kWaitFd;
    if (domain_->ops->cq_open(domain_.get(), &wanted, made, nullptr) == 0) return 0;
    wanted.wait_obj = ofi::kNoWait;
    return domain_->ops->cq_open(domain_.get(), &wanted, made, nullptr);
  });
  int fd;
  if (wanted.wait_obj == ofi::kWaitFd &&
      queue_->id.ops->control(&queue_->id, ofi::kGetWait, &fd) == 0) {
    wake_up_ = Fd(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  }
}

std::string Endpoint::provider() const { return provider_of(*info_); }

std::optional<Endpoint::Remote> Endpoint::meet(const Access& theirs) {
  Remote remote{0, theirs.key, theirs.base};
  const bool fits = theirs.provider == access_.provider && theirs.protocol == access_.protocol &&
                    theirs.name.size() == access_.name.size() &&
                    addresses_->ops->insert(addresses_.get(), theirs.name.data(), 1, &remote.number,
                                            0, nullptr) == 1;
  return fits ? std::optional(remote) : std::nullopt;
}

template <typename Post>
bool Endpoint::begin(OnDone on_done, Post post) {
  auto operation = std::make_unique<Operation>(Operation{{}, std::move(on_done)});
  void* const context = static_cast<ofi::Context*>(operation.get());
  const ssize_t status = post(registration_->mem_desc, context);
  if (status == -EAGAIN) return false;
  if (status == -ENOMEM) require(status, "make its buffers");
  operations_[context] = std::move(operation);
  if (status != 0) finish(context, 0, described(status));
  return true;
}

// A provider also reports errors on buffers of its own.
void Endpoint::finish(void* context, uint64_t size, const std::string& error) {
  if (const auto operation = operations_.extract(context)) operation.mapped()->on_done(size, error);
}

bool Endpoint::send(const Bytes& message, const Remote& to, OnDone on_done) {
  return begin(std::move(on_done), [&](void* memory, void* context) {
    return endpoint_->msg->send(endpoint_.get(), message.data(), message.size(), memory, to.number,
                                context);
  });
}

bool Endpoint::receive(const Bytes& buffer, OnDone on_done) {
  return begin(std::move(on_done), [&](void* memory, void* context) {
    return endpoint_->msg->recv(endpoint_.get(), buffer.data(), buffer.size(), memory,
                                ofi::kAnyPeer, context);
  });
}

bool Endpoint::read(const Bytes& to, const Remote& from, uint64_t offset, OnDone on_done) {
  return begin(std::move(on_done), [&](void* memory, void* context) {
    return endpoint_->rma->read(endpoint_.get(), to.data(), to.size(), memory, from.number,
                                from.base + offset, from.key, context);
  });
}

bool Endpoint::progress() {
  ofi::QueueEntry entries[32];
  const ssize_t count = queue_->ops->read(queue_.get(), entries, std::size(entries));
  for (ssize_t i = 0; i < count; ++i) finish(entries[i].op_context, entries[i].len, "");
  if (count >= 0 || count == -EAGAIN) return count > 0;
  ofi::QueueError error{};
  if (count != -ofi::kErrorAvailable || queue_->ops->readerr(queue_.get(), &error, 0) != 1) {
    throw Failure(KPS_INTERNAL, text("The RDMA device has failed: ", described(count), "."));
  }
  finish(error.op_context, 0, described(-error.err));
  return true;
}

bool Endpoint::may_sleep() {
  ofi::Id* queue = &queue_->id;
  return wake_up_ && fabric_->ops->trywait(fabric_.get(), &queue, 1) == 0;
}

}  // namespace kps
