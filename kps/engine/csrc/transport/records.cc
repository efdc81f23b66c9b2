#include "transport/records.h"

#include <cstring>

namespace kps {
namespace {

using namespace openssl;

// A key wears out after about 2^38 bytes (RFC 8446, 5.5). This is 2^27 at most.
constexpr uint64_t kRecordsOfAKey = 1 << 12;
constexpr char kLabel[] = "EXPERIMENTAL kps records";

}  // namespace

RecordCipher::RecordCipher(Ssl* session, bool of_dialler, bool seals)
    : session_(session),
      of_dialler_(of_dialler),
      seals_(seals),
      context_(lib_.EVP_CIPHER_CTX_new(), lib_.EVP_CIPHER_CTX_free) {
  require(context_ && lib_.EVP_CipherInit_ex(context_.get(), lib_.EVP_aes_128_gcm(), nullptr,
                                             nullptr, nullptr, seals));
}

void RecordCipher::begin(const uint8_t* header) {
  uint8_t key[16], nonce[12] = {};
  std::memcpy(nonce, &records_, sizeof records_);
  nonce[11] = of_dialler_;
  const bool is_due = records_++ % kRecordsOfAKey == 0;
  require(!is_due ||
          lib_.SSL_export_keying_material(session_, key, sizeof key, kLabel, sizeof kLabel - 1,
                                          nonce, sizeof nonce, 1) > 0);
  require(lib_.EVP_CipherInit_ex(context_.get(), nullptr, nullptr, is_due ? key : nullptr, nonce,
                                 seals_));
  add(header, nullptr, kRecordHeader);
}

void RecordCipher::add(const uint8_t* from, uint8_t* to, size_t size) {
  int written;
  require(lib_.EVP_CipherUpdate(context_.get(), to, &written, from, size));
}

void RecordCipher::seal(uint8_t* tag) {
  int written;
  require(lib_.EVP_CipherFinal_ex(context_.get(), tag, &written) &&
          lib_.EVP_CIPHER_CTX_ctrl(context_.get(), kGetTag, kRecordTag, tag) > 0);
}

bool RecordCipher::verify(uint8_t* tag) {
  int written;
  return lib_.EVP_CIPHER_CTX_ctrl(context_.get(), kSetTag, kRecordTag, tag) > 0 &&
         lib_.EVP_CipherFinal_ex(context_.get(), tag, &written) > 0;
}

}  // namespace kps
