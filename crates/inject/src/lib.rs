//! Decides how a pod changes when it gets the sidecar, and rewrites manifests to match. It does no I/O.
//!
//! `documents` makes two passes over the input, one piece at a time. The first collects what
//! the input says about the cluster. The second finds the pod templates (`workload`), and `plan` turns
//! each into the template that it should be. The original text is then edited until it means the new
//! object, so that comments and layout stay.
//!
//! The webhook has no text to keep, and calls [`plan_pod`].

#![cfg_attr(test, allow(clippy::restriction))]

pub mod documents;
mod plan;
pub mod view;
mod workload;
mod yaml;

pub use self::{
    plan::{
        cluster::{Cluster, Context},
        decision::Decision,
        json::{Get, items, value_at},
        mesh::is_proxy,
        original::CONFIG_VARIABLE,
        probe::Timing,
        repair::{
            Refit, inherited_settings, keep_injected, restore_restart_policy, without_sidecar,
        },
        settings::{
            ANNOTATION_PREFIX, ContainerSettings, IGNORED_ANNOTATION, InjectSettings, OPT_IN,
            SKIPPED_ANNOTATION, STAMP_ANNOTATION, how_to_ask, with_prefix,
        },
    },
    workload::{Action, Job, Journal, Note, NoteKind, plan_pod, refit_pod},
};
