#pragma once

#include <set>

#include "gpu/communicator.h"
#include "node/node.h"

namespace kps {

constexpr int kMostInClique = 64;

// The hosts whose workers reduce through NCCL.
struct Cliques {
  std::set<int> hosts;
  std::shared_ptr<Communicator> own;  // If this host is one of them.
};

// Every member calls this at once, and all come to the same hosts. A host qualifies if each of its
// workers has NCCL and a GPU of its own. If NCCL then fails a known-answer check on any host, by
// an error, a wrong sum or a hang, no host uses it.
Cliques form_cliques(Node& node, Device& device, const Ranks& group);

}  // namespace kps
