// Start and wait as typed FFI calls, for the CPU and for a GPU. ../calls.py emits them.
#include "calls.h"

namespace kps_ops::jax {

XLA_FFI_DEFINE_HANDLER_SYMBOL(kps_start_call, start_on_host, bind_start(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(kps_wait_call, wait_on_host, bind_wait(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(kps_exchange_call, exchange_on_host, bind_exchange());
XLA_FFI_DEFINE_HANDLER_SYMBOL(kps_tables_call, tables_on_host, bind_tables());

// They only pass JAX's stream on to the engine, so they need no CUDA header.
XLA_FFI_DEFINE_HANDLER_SYMBOL(kps_gpu_start_call, start_on_gpu,
                              bind_start(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(kps_gpu_wait_call, wait_on_gpu,
                              bind_wait(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));

}  // namespace kps_ops::jax
