//! The commands across pods. They work through `kubectl`, so they have the user's own login and
//! rights, and the sidecar needs no port that is open for control.
//!
//! A [`Target`] is first turned into its pods (`target`, `pod`). Our own command is then run in each
//! pod's sidecar with `kubectl exec` (`remote`), several at a time with [`side_by_side`]. The answers
//! to `status` are ranked in `status`, and `drain` says whether a drain would cut off a workload.
//!
//! Only commands and flags of release 0.1 are used in a pod, except for `dump`, so pods of any
//! release answer.

pub mod drain;
mod kubectl;
mod pod;
pub mod remote;
pub mod status;
mod target;

pub use self::{
    kubectl::{Kubectl, KubectlError, Output},
    pod::Pod,
    remote::{PodError, side_by_side},
    target::{Namespaces, Target, TargetError},
};
