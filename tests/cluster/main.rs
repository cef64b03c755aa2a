//! The real image under a real kubelet. Start these with `tests/cluster/run`.

#![allow(clippy::restriction)]

#[path = "../support/mod.rs"]
pub mod support;

mod database;
pub mod manifest;
pub mod namespace;
mod other_webhook;
pub mod proxy;
mod registry;
pub mod release;
mod twins;

mod admission;
mod adoption;
mod back_out;
mod by_hand;
mod chart;
mod defaults;
mod endings;
mod evidence;
mod fleet;
mod history;
mod holds;
mod label;
mod latch;
mod live;
mod long;
mod meshes;
mod neighbours;
mod operations;
mod outages;
mod peers;
mod policies;
mod promise;
mod rare_faults;
mod reasons;
mod resident;
mod suspicions;
mod whole_node;
