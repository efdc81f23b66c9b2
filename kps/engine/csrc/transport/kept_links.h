#pragma once

#include <memory>
#include <string>
#include <vector>

namespace kps {

struct Link;

// A data link between hosts that has outlived its generation. Links within a host never do: a
// worker that was left out while frozen may still write to their shared memory. Nor do those that
// use RDMA, whose keys end with the generation.
struct KeptLink {
  std::shared_ptr<Link> link;  // It has one owner, which need not know what a link is.
  std::string incarnation;     // The peer's.
  bool is_dialler;
  int thread;
};
using KeptLinks = std::vector<KeptLink>;

inline KeptLinks take_links_of(int thread, KeptLinks& kept) {
  KeptLinks own;
  for (KeptLink& each : kept) {
    if (each.link && each.thread == thread) own.push_back(std::move(each));
  }
  return own;
}

}  // namespace kps
