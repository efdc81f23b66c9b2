// What the two files of the C interface share.
#pragma once

#include "node/node.h"

struct kps_exchange {
  std::shared_ptr<kps::Exchange> exchange;
  std::weak_ptr<kps::Node> node;
  std::vector<kps::Span> on_gpu;  // Where each result is.
};

namespace kps {

std::shared_ptr<Node> default_node();  // Null if this process is in no job.
int report(const Failure& failure, kps_error* error);

}  // namespace kps
