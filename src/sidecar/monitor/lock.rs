//! Locking that survives a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in one request must not take every later one with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
