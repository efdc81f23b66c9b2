#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

int main(int count, char** arguments) {
  setenv("FI_PROVIDER", "tcp", /*replace=*/0);
  setenv("FI_MR_CACHE_MONITOR", "disabled", /*replace=*/0);  // As kps/engine/rdma.py does.
  return doctest::Context(count, arguments).run();
}
