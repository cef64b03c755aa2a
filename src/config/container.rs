//! One watched container: its checks, with the missing ones filled in, and its limits.

use std::{path::PathBuf, time::Duration};

use super::check::{Check, Patience, Pattern, Target};
use crate::{
    api::probe::{PerProbe, Probe},
    gate::Limits,
};

#[derive(Debug)]
pub struct Container {
    pub name: String,
    /// As written. [`Container::checks_for`] fills the gaps.
    pub checks: PerProbe<Vec<NamedCheck>>,
    /// Readiness is the app's own command, reported by `readylatch probe ready`.
    pub exec_readiness: bool,
    pub limits: Limits,
    pub progress: Option<Progress>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamedCheck {
    pub name: String,
    pub check: Check,
}

#[derive(Clone, Debug)]
pub struct Progress {
    pub source: ProgressSource,
    pub pattern: Option<Pattern>,
}

#[derive(Clone, Debug)]
pub enum ProgressSource {
    Check(Check),
    File { path: PathBuf, timeout: Duration },
}

impl Container {
    /// Startup defaults to readiness, and readiness to liveness. Liveness defaults to a TCP
    /// connect, because a readiness check also fails for an app that is merely busy.
    pub fn checks_for(&self, probe: Probe) -> Vec<NamedCheck> {
        match probe {
            _ if !self.checks[probe].is_empty() => self.checks[probe].clone(),
            Probe::Startup => self.checks_for(Probe::Readiness),
            Probe::Readiness => self.checks.liveness.clone(),
            Probe::Liveness => self.checks.readiness.iter().take(1).map(connect_to).collect(),
        }
    }

    pub fn validate(&self) -> Result<(), &'static str> {
        match (&self.progress, self.limits.stall_timeout) {
            (Some(_), None) => Err("--progress (progress) needs --stall-timeout (stallTimeout)"),
            (None, Some(_)) => Err("--stall-timeout (stallTimeout) needs --progress (progress)"),
            _ => Ok(()),
        }
    }
}

fn connect_to(readiness: &NamedCheck) -> NamedCheck {
    let Check { target, patience } = &readiness.check;
    NamedCheck::nth(Probe::Liveness, 0, Target::Tcp(target.address().clone()), *patience)
}

impl NamedCheck {
    /// Named `ready`, `ready-2` and so on.
    pub fn nth(probe: Probe, index: usize, target: Target, patience: Patience) -> Self {
        let word = probe.word();
        let name = if index == 0 { word.to_owned() } else { format!("{word}-{}", index + 1) };
        Self { name, check: Check { target, patience } }
    }
}

/// Kubernetes' rule for a container's name, which also makes it safe in a file name.
pub fn parse_name(name: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&name.len()) && name.chars().all(is_allowed) {
        Ok(name.to_owned())
    } else {
        Err("a container's name is 1 to 63 lower-case letters, digits and dashes".into())
    }
}
