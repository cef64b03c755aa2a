//! Everything that runs outside a pod. It is the Cargo feature `kube`, which the build that is copied
//! into each pod leaves out.
//!
//! | folder | job |
//! |---|---|
//! | `controller` | records restarts, backs out of a workload that can't start with the sidecar, and answers the hold on peers |
//! | `webhook` | injects pods as they are created |
//! | `fleet` | runs `status`, `pause` and the like in many pods, through kubectl |
//! | `inject` | decides how a pod changes, and rewrites manifests |
//! | `yaml` | edits YAML text in place |
//!
//! They read a pod's spec through the typed `view`s, its state through `pod`, and a container's probes
//! and settings through `setup`. The first two keep a `cache` of what the `api_server` has, and the
//! controller tells the others what it has found in a `report`.

#![cfg_attr(test, allow(clippy::restriction))]

mod api_server;
mod cache;
pub mod controller;
pub mod fleet;
pub mod manifests;
mod pod;
mod report;
mod setup;
mod time;
pub mod webhook;
