//! Asks the app, as the kubelet would, and says what it found.
//!
//! Begin at [`run`]. It hands each attempt to the file for its protocol, which is `http/`, `grpc`,
//! `heartbeat` or `resident`; a TCP check is no more than `dial`. Those build on `h2`, `tls`, `dial`
//! and `file`, and `blocking` keeps slow calls off the event loop.
//! `progress` samples a boot's progress, `command` describes how the app's own exec probe ended,
//! and `components` finds the part of a long answer that is worth quoting.
//!
//! A result passes through these types, in this order:
//!
//! | type | is |
//! |---|---|
//! | [`CheckResult`] | what one check found; it holds a `CheckError` unless the check passed |
//! | `sidecar::Observation` | the outcomes of all of one probe's checks |
//! | `gate::WorkResult` | those, reduced to passed, failed or inconclusive, which is all the gate sees |
//! | `gate::Decision` | the gate's answer: a status, and the rule that gave it |
//! | `sidecar::Answer` | the decision with its reason in words, and the results again |
//! | `api::report::Report` | the verdict as JSON, less what its caller may not see |

mod components;
pub mod connect;
pub mod file;
mod grpc;
mod h2;
pub mod http;
pub mod progress;
mod resident;
pub mod result;
mod run;
pub mod runtime;
mod secrets;

#[cfg(test)]
pub use self::runtime::Deadline;
pub use self::{
    resident::{Resident, TaskRunner},
    result::{CheckResult, root_cause},
    run::{App, run, run_shared},
    runtime::Extension,
};
