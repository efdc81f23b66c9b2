#include "transport/transport.h"

#include "rdma/rdma_mesh.h"
#include "transport/mesh.h"

namespace kps {

std::unique_ptr<Transport> Transport::make(const Plan& plan, KeptLinks kept, Poller& poller,
                                           Receiver& receiver, Counters& counters) {
  if (plan.rdma)
    return std::make_unique<RdmaMesh>(plan, std::move(kept), poller, receiver, counters);
  return std::make_unique<Mesh>(plan, std::move(kept), poller, receiver, counters);
}

}  // namespace kps
