//! What each of our processes needs, in a pod or in the cluster: an HTTP `server`, `signals`, a `log`,
//! `threads` for the calls that block, and a `terminal`.

#![cfg_attr(test, allow(clippy::restriction))]

pub mod log;
pub mod metrics;
pub mod server;
mod signals;
pub mod sockets;
pub mod terminal;
pub mod threads;

use std::{
    error::Error,
    io,
    sync::{Mutex, MutexGuard, PoisonError},
};

pub use self::signals::Signals;

/// A panic in one request must not take every later one with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which a call within the cluster can spare"
)]
pub fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The innermost error, which says what went wrong and not which layer noticed.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error_chain(error).last().unwrap_or(error)
}

/// An error, and then each that has caused it.
pub fn error_chain<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        // `io::Error::source` skips the error that it wraps.
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
}
