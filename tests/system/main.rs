//! The real binary beside other people's programs, and on a hostile machine. These need root and
//! the tools that `.ci/install` brings: `cargo test --test system`.

#![allow(clippy::restriction)]

#[path = "../support/mod.rs"]
pub mod support;

mod chart;
mod machine;
mod monitoring;
mod peers;
mod tools;
mod vitals;
