//! One watched container: its checks, with the missing ones filled in, and its limits.

use std::{path::PathBuf, time::Duration};

use gate::{Holds, LatchOn, Limits, Policy, Source, StartupProbe};
use indexmap::IndexMap;

use super::{
    check::{Check, Pattern, Target},
    error::ConfigError,
    spec::SavedSpec,
};
use crate::{PerProbe, Probe, duration::exact};

/// As in `SetDefaults_Probe` in pkg/apis/core/v1/defaults.go.
const DEFAULT_FAILURE_THRESHOLD: u32 = 3;

#[derive(Debug, Default)]
pub struct Container {
    pub name: String,
    /// As written. [`Container::checks_for`] fills the gaps.
    pub checks: PerProbe<Vec<NamedCheck>>,
    /// Readiness is the app's own command, reported by `readylatch probe ready`.
    pub exec_readiness: bool,
    /// The app has no readiness probe of its own.
    pub readiness_follows_liveness: bool,
    pub liveness_failure_threshold: Option<u32>,
    pub startup_failure_threshold: Option<u32>,
    /// The probes that the container lacks, or that do not ask the sidecar.
    pub probes_not_redirected: Vec<Probe>,
    /// A resident is to have our port served while the sidecar is down.
    pub standby: bool,
    pub startup_probe: StartupProbe,
    pub limits: Limits,
    pub progress: Option<Progress>,
    pub dependencies: Vec<NamedCheck>,
    pub holds: Holds,
    /// It is `Live` only if there is no startup check and no startup command.
    pub latch_on: LatchOn,
    /// What all of this was resolved from, for a process that stands in for the sidecar.
    pub spec: SavedSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamedCheck {
    pub name: String,
    pub check: Check,
}

#[derive(Clone, Debug)]
pub struct Progress {
    /// `None` stands for `activity`: the CPU time and the disk I/O of the app's cgroup.
    pub check: Option<Check>,
    pub pattern: Option<Pattern>,
}

impl Container {
    /// Startup defaults to readiness, and readiness to liveness unless it is a command. Liveness
    /// defaults to a TCP connect, because a readiness check also fails for an app that is merely
    /// busy.
    fn source(&self, probe: Probe) -> Source {
        let PerProbe { startup, readiness, liveness } = &self.checks;
        let are_the_same = |a: &[NamedCheck], b: &[NamedCheck]| {
            a.iter().map(|named| &named.check).eq(b.iter().map(|named| &named.check))
        };
        let latches_on_liveness = self.latch_on == LatchOn::Live
            || (self.readiness_follows_liveness && startup.is_empty());
        match probe {
            // With no checks written for it, liveness may be a command, which only it can run.
            Probe::Startup if latches_on_liveness => match liveness.is_empty() {
                true => Source::None,
                false => Source::Checks(Probe::Liveness),
            },
            // One run then serves both, and readiness need not ask twice.
            Probe::Startup if startup.is_empty() || are_the_same(startup, readiness) => {
                self.source(Probe::Readiness)
            }
            _ if !self.checks[probe].is_empty() => Source::Checks(probe),
            Probe::Readiness if self.readiness_follows_liveness => Source::LivenessFailures(
                self.liveness_failure_threshold.unwrap_or(DEFAULT_FAILURE_THRESHOLD),
            ),
            Probe::Readiness if self.exec_readiness => Source::Command,
            Probe::Readiness if !liveness.is_empty() => Source::Checks(Probe::Liveness),
            Probe::Liveness if readiness.iter().find_map(connect_to).is_some() => {
                Source::Checks(Probe::Liveness)
            }
            _ => Source::None,
        }
    }

    pub fn checks_for(&self, probe: Probe) -> Vec<NamedCheck> {
        match self.source(probe) {
            _ if !self.checks[probe].is_empty() => self.checks[probe].clone(),
            _ if probe == Probe::Liveness => {
                Vec::from_iter(self.checks.readiness.iter().find_map(connect_to))
            }
            Source::Checks(origin) => self.checks[origin].clone(),
            _ => Vec::new(),
        }
    }

    /// Every check, whatever it is for.
    fn targets(&self) -> impl Iterator<Item = &Target> {
        let lists =
            Probe::ALL.into_iter().map(|probe| &self.checks[probe]).chain([&self.dependencies]);
        let progress = self.progress.iter().flat_map(|progress| &progress.check);
        lists.flatten().map(|named| &named.check).chain(progress).map(|check| &check.target)
    }

    /// Whether any of its checks is a command.
    pub fn has_commands(&self) -> bool {
        self.targets().any(|target| matches!(target, Target::Exec(_)))
    }

    /// The files of the app's that show its health or its progress.
    pub fn watched_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.targets().filter_map(|target| match target {
            Target::File(file) => Some(&file.path),
            _ => None,
        })
    }

    /// Whether its postStart hook is to leave a resident.
    pub fn needs_resident(&self) -> bool {
        self.standby || self.has_commands()
    }

    /// How many failures in a row make the kubelet restart the container. `None` if no number does,
    /// or if we were not told.
    pub fn failure_threshold(&self, probe: Probe) -> Option<u32> {
        match probe {
            Probe::Startup => self.startup_failure_threshold,
            Probe::Readiness => None,
            Probe::Liveness => self.liveness_failure_threshold,
        }
    }

    /// The limits and holds that are in force, as they would be written in annotations.
    pub fn settings(&self) -> IndexMap<String, String> {
        let (limits, holds) = (self.limits, self.holds);
        let joined = |words: Vec<String>| Some(words.join(",")).filter(|it| !it.is_empty());
        let limit = |limit: Option<Duration>| limit.map_or("never".into(), exact);
        let dependencies = self.dependencies.iter().map(|it| it.check.target.to_string());
        let progress = self.progress.as_ref().map(|progress| {
            progress.check.as_ref().map_or("activity".into(), |check| check.target.to_string())
        });
        let has_hold = holds.any() || self.has_commands();
        let settings = [
            ("enforce-after", Some(limit(limits.enforce_after))),
            ("enforce-if-idle", limits.enforce_if_idle.map(exact)),
            ("startup-deadline", limits.startup_deadline.map(exact)),
            ("progress", progress),
            ("stall-timeout", limits.stall_timeout.map(exact)),
            ("latch-on", (self.latch_on == LatchOn::Live).then(|| "live".into())),
            ("depends-on", joined(dependencies.collect())),
            ("hold-when", joined(holds.conditions().map(String::from).collect())),
            ("max-hold", has_hold.then(|| limit(holds.max))),
            ("observe", holds.observe.then(|| "true".into())),
        ];
        settings.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    pub fn policy(&self) -> Policy {
        let sources = PerProbe::from_fn(|probe| self.source(probe));
        let Self { limits, startup_probe: startup, holds, latch_on, .. } = *self;
        Policy { limits, sources, startup, holds, latch_on }
    }
}

fn connect_to(readiness: &NamedCheck) -> Option<NamedCheck> {
    let target = Target::Tcp(readiness.check.target.address()?.clone());
    let check = Check { target, ..readiness.check };
    Some(NamedCheck { name: Probe::Liveness.word().into(), check })
}

/// Kubernetes' rule for a container's name, which also makes it safe in a file name.
pub fn parse_name(name: &str) -> Result<String, ConfigError> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid = (1..=63).contains(&name.len()) && name.chars().all(is_allowed);
    is_valid.then(|| name.to_owned()).ok_or(ConfigError::ContainerName)
}
