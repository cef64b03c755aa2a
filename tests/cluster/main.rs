//! The real image under a real kubelet. Start these with `tests/cluster/run`.

#[path = "../support/mod.rs"]
mod support;

mod manifest;
mod namespace;
mod twins;

mod adoption;
mod guide;
mod latch;
mod outages;
mod policies;
mod promise;
mod reasons;
mod whole_node;
