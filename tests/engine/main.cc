#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

int main(int count, char** arguments) {
  setenv("FI_PROVIDER", "tcp", /*replace=*/0);
  return doctest::Context(count, arguments).run();
}
