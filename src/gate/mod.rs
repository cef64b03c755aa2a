//! Every decision about a probe, as a plain state machine: no I/O, no async, and time is passed in.
//!
//! Each watched container has a [`Gate`]. A [`Generation`] is one run of that container, and its
//! *latch* is set when the app first passes its startup checks. Until then liveness is not
//! enforced. A *reset*, which the postStart hook causes, begins a new generation with no latch.
//!
//! A caller gives each probe to [`Gate::begin`]. The gate answers, or hands out a [`Ticket`] that
//! says which work to do. The caller does it and gives the findings to [`Gate::finish`], which
//! again answers or hands out a ticket. HTTP, gRPC, wrapped commands and a `readylatch probe` with
//! no sidecar all go through these two calls.
//!
//! Read `step.rs` for those types, and then `decide.rs` for the rules, of which `hold.rs` has
//! one. `state.rs` has what changes a gate between probes, and `policy.rs` what the config tells it.

mod decide;
mod fault;
mod generation;
mod hold;
mod policy;
#[cfg(test)]
mod proof;
mod state;
mod step;
#[cfg(test)]
mod tests;

#[cfg(test)]
pub use self::fault::Fault;
pub use self::{
    generation::Generation,
    policy::{Holds, LatchOn, Limits, Policy, Source, StartupProbe},
    state::{Gate, Override, OverrideKind},
    step::{Basis, Decision, Finding, Findings, Hold, Request, Step, Ticket, Work, dependency_bit},
};
