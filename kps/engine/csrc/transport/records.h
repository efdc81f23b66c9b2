// The records of an encrypted stream: a header as in TLS, the ciphertext, and a tag over both.
#pragma once

#include <cstdint>
#include <memory>

#include "base/memory.h"
#include "transport/openssl.h"

namespace kps {

constexpr size_t kRecordHeader = 5, kRecordTag = 16, kMostPlaintext = 32 << 10;
constexpr size_t kMostRecordBytes = kRecordHeader + kMostPlaintext + kRecordTag;

inline size_t record_bytes(const uint8_t* header) {
  return kRecordHeader + (header[3] << 8 | header[4]);
}

// AES-128-GCM for one direction of a stream. A record's nonce is its number, so a record that is
// replayed, moved or left out fails as one that is altered does.
class RecordCipher {
 public:
  // The keys are exported from `session`. `of_dialler` tells the two directions apart.
  RecordCipher(openssl::Ssl* session, bool of_dialler, bool seals);

  // A record takes one `begin`, then `add` for each piece of it in turn, and then an end.
  void begin(const uint8_t* header);
  void add(const uint8_t* from, uint8_t* to, size_t size);
  void seal(uint8_t* tag);
  bool verify(uint8_t* tag);

 private:
  const openssl::Library& lib_ = openssl::library();
  openssl::Ssl* const session_;
  const bool of_dialler_, seals_;
  std::unique_ptr<openssl::CipherContext, void (*)(openssl::CipherContext*)> context_;
  uint64_t records_ = 0;
};

}  // namespace kps
