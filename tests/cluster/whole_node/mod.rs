//! Tests that need the node to themselves. By their names they run last, and keep no other waiting.

mod parity;
mod pressure;
mod roll_out;
