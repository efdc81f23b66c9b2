// The few functions of OpenSSL 1.1.1 and 3 that kps needs. They are loaded at run time, so that
// building the engine needs no headers.
#pragma once

#include <cstddef>
#include <string>

namespace kps::openssl {

struct Method;
struct Context;
struct Ssl;
struct Bio;
struct BioMethod;
struct Cipher;
struct CipherContext;

constexpr int kSetLeastVersion = 123, kTls13 = 0x0304, kVerifyPeer = 1, kWantRead = 2;
constexpr int kGetTag = 0x10, kSetTag = 0x11;

using ClientKey = unsigned (*)(Ssl*, const char*, char*, unsigned, unsigned char*, unsigned);
using ServerKey = unsigned (*)(Ssl*, const char*, unsigned char*, unsigned);

#define KPS_OPENSSL_FUNCTIONS(F)                                                                 \
  F(const Method*, TLS_method)                                                                   \
  F(Context*, SSL_CTX_new, const Method*)                                                        \
  F(long, SSL_CTX_ctrl, Context*, int, long, void*)                                              \
  F(int, SSL_CTX_set_ciphersuites, Context*, const char*)                                        \
  F(int, SSL_CTX_set_num_tickets, Context*, size_t)                                              \
  F(void, SSL_CTX_set_psk_client_callback, Context*, ClientKey)                                  \
  F(void, SSL_CTX_set_psk_server_callback, Context*, ServerKey)                                  \
  F(Ssl*, SSL_new, Context*)                                                                     \
  F(void, SSL_free, Ssl*)                                                                        \
  F(int, SSL_set_ex_data, Ssl*, int, const void*)                                                \
  F(void*, SSL_get_ex_data, const Ssl*, int)                                                     \
  F(void, SSL_set_verify, Ssl*, int, void*)                                                      \
  F(void, SSL_set_bio, Ssl*, Bio*, Bio*)                                                         \
  F(void, SSL_set_connect_state, Ssl*)                                                           \
  F(void, SSL_set_accept_state, Ssl*)                                                            \
  F(int, SSL_do_handshake, Ssl*)                                                                 \
  F(int, SSL_get_error, const Ssl*, int)                                                         \
  F(int, SSL_export_keying_material, Ssl*, void*, size_t, const char*, size_t, const void*,      \
    size_t, int)                                                                                 \
  F(const BioMethod*, BIO_s_mem)                                                                 \
  F(Bio*, BIO_new, const BioMethod*)                                                             \
  F(int, BIO_read, Bio*, void*, int)                                                             \
  F(int, BIO_write, Bio*, const void*, int)                                                      \
  F(const Cipher*, EVP_aes_128_gcm)                                                              \
  F(CipherContext*, EVP_CIPHER_CTX_new)                                                          \
  F(void, EVP_CIPHER_CTX_free, CipherContext*)                                                   \
  F(int, EVP_CIPHER_CTX_ctrl, CipherContext*, int, int, void*)                                   \
  F(int, EVP_CipherInit_ex, CipherContext*, const Cipher*, void*, const void*, const void*, int) \
  F(int, EVP_CipherUpdate, CipherContext*, void*, int*, const void*, int)                        \
  F(int, EVP_CipherFinal_ex, CipherContext*, void*, int*)                                        \
  F(void, ERR_clear_error)                                                                       \
  F(unsigned long, ERR_get_error)                                                                \
  F(const char*, ERR_reason_error_string, unsigned long)

struct Library {
#define KPS_DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
  KPS_OPENSSL_FUNCTIONS(KPS_DECLARE)
#undef KPS_DECLARE
};

// Throws a KPS_CONFIG if there is none.
const Library& library();

std::string last_error();
// For the result of a call that fails only if OpenSSL is set up to refuse it.
void require(bool holds);

}  // namespace kps::openssl
