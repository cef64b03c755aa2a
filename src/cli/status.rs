//! `wait`, and `status` inside a pod. Its screen gives the state, then the reason, then the past.

use std::{
    io::IsTerminal,
    thread::sleep,
    time::{Duration, Instant},
};

use clap::Args;
#[cfg(feature = "kube")]
use cluster::fleet::{self, TargetFlags};
use model::{
    Boot, Cause, Change, CheckReport, ContainerStatus, HoldStatus, OverrideStatus, Phase,
    ProbeStatus, SidecarStatus, Status, Vitals,
    duration::{self, rough_ms},
    text::inert_line,
};
use runtime::terminal::{CliError, StatusFlags, note, say_json};

use super::flags::SidecarFlags;
use crate::agent::CallError;

#[derive(Args)]
pub(crate) struct StatusArguments {
    #[command(flatten)]
    flags: StatusFlags,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[cfg(feature = "kube")]
    #[command(flatten)]
    target: TargetFlags,
}

pub(crate) fn run(arguments: StatusArguments) -> Result<(), CliError> {
    let flags = &arguments.flags;
    #[cfg(feature = "kube")]
    if let Some(cluster) = arguments.target.cluster(arguments.sidecar.container()?) {
        return runtime::terminal::block_on(fleet::status(&cluster, flags));
    }
    let sidecar = arguments.sidecar.endpoint()?;
    let has_colour = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    loop {
        match sidecar.status() {
            Ok(status) => {
                match flags.output.is_json() {
                    true => say_json(&status)?,
                    false => flags.draw(&render(&status, has_colour))?,
                }
                if flags.exit_code && status.containers.iter().any(ContainerStatus::is_in_trouble) {
                    return Err(CliError::AlreadyReported);
                }
            }
            Err(error @ CallError::Refused(_)) => return Err(error.into()),
            Err(error) if flags.watch => note(&error.to_string()),
            Err(error) => return Err(error.into()),
        }
        if !flags.watch {
            return Ok(());
        }
        sleep(Duration::from_secs(1));
    }
}

#[derive(Args)]
pub(crate) struct WaitArguments {
    /// Give up after this long
    // It runs in the sidecar's container, where READYLATCH_TIMEOUT is meant for checks.
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::parse, env = "READYLATCH_WAIT_TIMEOUT")]
    timeout: Duration,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

/// The state folder of a sandboxed pod may hold no socket, so the port counts too.
pub(crate) fn wait(WaitArguments { timeout, sidecar }: WaitArguments) -> Result<(), CliError> {
    let (by_address, preferred) = (sidecar.without_folder().endpoint()?, sidecar.endpoint()?);
    let started = Instant::now();
    loop {
        let left = || timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(50));
        match preferred.ping(left()) {
            Ok(()) => return Ok(()),
            Err(_) if by_address.ping(left().min(Duration::from_secs(1))).is_ok() => {
                return Ok(());
            }
            Err(error) if started.elapsed() >= timeout => {
                let timeout = duration::rough(timeout);
                return Err(CliError::Failed(format!("gave up after {timeout}: {error}")));
            }
            // Every millisecond here is added to the pod's start.
            Err(_) => sleep(Duration::from_millis(10)),
        }
    }
}

/// `--json` has the rest.
const SHOWN_CHANGES: usize = 10;

#[derive(Clone, Copy)]
enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
    Bold = 1,
}

struct Screen {
    has_colour: bool,
    lines: Vec<String>,
}

pub(crate) fn render(status: &SidecarStatus, has_colour: bool) -> String {
    let containers = status.containers.iter().map(|container| {
        let mut screen = Screen { has_colour, lines: Vec::new() };
        screen.container(container);
        screen.lines.join("\n")
    });
    containers.collect::<Vec<_>>().join("\n\n")
}

impl Screen {
    fn paint(&self, colour: Colour, text: &str) -> String {
        if self.has_colour { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.into() }
    }

    fn heading(&mut self, title: &str) {
        self.lines.push(format!("\n  {}", self.paint(Colour::Bold, title)));
    }

    fn container(&mut self, container: &ContainerStatus) {
        let (colour, phase) = match container.phase {
            Phase::Down => (Colour::Red, "down"),
            Phase::Starting => (Colour::Yellow, "starting"),
            Phase::Ready => (Colour::Green, "ready"),
            Phase::Unready => (Colour::Yellow, "not ready"),
            Phase::Failing => (Colour::Red, "failing liveness"),
            Phase::Paused => (Colour::Yellow, "paused"),
            Phase::Draining => (Colour::Yellow, "draining"),
        };
        let is_down = container.phase == Phase::Down;
        let liveness = match container.liveness_enforced {
            _ if is_down => "",
            true => ", liveness enforced",
            false => ", liveness held",
        };
        self.lines.push(format!(
            "{}: {} for {} (generation {}{liveness})",
            self.paint(Colour::Bold, &inert_line(&container.name)),
            self.paint(colour, phase),
            rough_ms(container.phase_for_ms),
            container.generation,
        ));
        let ending = match &container.ending {
            Some(ending) if is_down => Some(format!("stopped: {}", ending.message)),
            _ => container.last_restart(),
        };
        self.lines.extend(ending.map(|line| format!("  {}", inert_line(&line))));
        self.lines.extend(container.peers_summary().map(|line| format!("  {}", inert_line(&line))));
        self.pause_or_drain("pause", container.pause.as_ref());
        self.pause_or_drain("drain", container.drain.as_ref());
        if let Some(progress) = &container.progress {
            let (ago, seen) =
                (rough_ms(progress.unchanged_for_ms), inert_line(&progress.last_seen));
            self.lines.push(format!("  last progress {ago} ago: {seen}"));
        }
        if let Some(hold) = &container.hold {
            self.hold(hold);
        }
        if !is_down {
            self.lines.push(format!("  vitals: {}", vitals(container.vitals.as_ref())));
        }
        self.lines
            .extend(container.settings_line().map(|it| format!("  settings: {}", inert_line(&it))));
        self.lines.extend(container.warnings.iter().map(|it| format!("  {}", inert_line(it))));

        self.heading("Probes");
        if container.probes.is_empty() {
            self.lines.push("    none has come yet".into());
        }
        container.probes.iter().for_each(|probe| self.probe(probe));

        self.heading("Boots (one for each generation, which is one run of the container)");
        for boot in container.boots.iter().rev() {
            self.boot(boot, if container.latches_on_live { "live" } else { "ready" });
        }

        if !container.timeline.is_empty() {
            self.heading("Timeline");
        }
        container.timeline.iter().rev().take(SHOWN_CHANGES).for_each(|change| self.change(change));
    }

    fn hold(&mut self, HoldStatus { name, reason, left_ms, .. }: &HoldStatus) {
        let left = left_ms.map_or("no time limit".into(), |ms| format!("{} left", rough_ms(ms)));
        let why = match name {
            Cause::Starting => "a failing liveness check does not count until the app has started",
            Cause::Paused => "a failing liveness check does not count until the pause ends",
            _ => reason,
        };
        self.lines.push(format!("  hold {name}, {left}: {}", inert_line(why)));
    }

    fn pause_or_drain(&mut self, name: &str, active: Option<&OverrideStatus>) {
        if let Some(OverrideStatus { left_ms, reason, .. }) = active {
            let reason = reason
                .as_deref()
                .map(|reason| format!(": {}", inert_line(reason)))
                .unwrap_or_default();
            self.lines.push(format!("  the {name} ends in {}{reason}", rough_ms(*left_ms)));
        }
    }

    fn status(&self, status: Status) -> String {
        let colour = match status {
            Status::Pass => Colour::Green,
            Status::Warn => Colour::Yellow,
            Status::Fail => Colour::Red,
        };
        self.paint(colour, status.into_str())
    }

    fn probe(&mut self, probe: &ProbeStatus) {
        let why = probe.cause.map(|cause| format!("  {cause}: {}", inert_line(&probe.message)));
        let (status, time, why) =
            (self.status(probe.status), rough_ms(probe.for_ms), why.unwrap_or_default());
        self.lines.push(format!("    {:<10} {status} for {time}{why}", probe.probe));
        self.lines
            .extend(probe.hint.iter().map(|hint| format!("      hint: {}", inert_line(hint))));
        for check in &probe.checks {
            self.check(check, probe.checked_ago_ms);
            // Under a pause or a drain, or among several failures, the line above does not say it.
            if let Some(fact) = check.message.as_ref().filter(|fact| !probe.message.contains(*fact))
            {
                let body = check.body.as_ref().map(|body| format!(": {body}")).unwrap_or_default();
                self.lines.push(format!("        {}", inert_line(&format!("{fact}{body}"))));
            }
        }
    }

    fn check(&mut self, check: &CheckReport, ago_ms: u64) {
        let facts = [
            check.cause.map(|cause| cause.to_string()),
            check.http_status.map(|status| format!("HTTP {status}")),
            (check.attempts > 1).then(|| format!("{} attempts", check.attempts)),
            Some(format!("took {}, {} ago", rough_ms(check.duration_ms), rough_ms(ago_ms))),
        ];
        let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let (name, status) = (inert_line(&check.name), self.status(check.status));
        self.lines.push(format!("      {name:<8} {status} ({facts})"));
    }

    /// `latching` is what the app has to be for the latch to be set.
    fn boot(&mut self, boot: &Boot, latching: &str) {
        let ready = match boot.ready_after_ms {
            Some(ms) => format!("{latching} after {}", rough_ms(ms)),
            None if boot.ending.is_none() => format!("not {latching} yet"),
            None => format!("never {latching}"),
        };
        let ending = boot
            .ending
            .as_ref()
            .map(|it| format!("; {}", inert_line(&it.message)))
            .unwrap_or_default();
        let (number, ago) = (boot.generation, rough_ms(boot.started_ago_ms));
        self.lines.push(format!("    #{number:<3} began {ago} ago, {ready}{ending}"));
    }

    fn change(&mut self, change: &Change) {
        let repeats = (change.count > 1)
            .then(|| format!(" ({} times in {})", change.count, rough_ms(change.first_ago_ms)));
        let (ago, message) = (rough_ms(change.ago_ms), inert_line(&change.message));
        self.lines.push(format!("    {ago:>7} ago  {message}{}", repeats.unwrap_or_default()));
    }
}

fn vitals(vitals: Option<&Vitals>) -> String {
    let Some(vitals) = vitals else {
        return "not available, because no exec postStart hook or resident has passed them".into();
    };
    let mib = |bytes: u64| format!("{} MiB", bytes.div_ceil(1 << 20));
    let limit = vitals.memory_limit_bytes.map(|limit| format!(" of {}", mib(limit)));
    let memory =
        vitals.memory_bytes.map(|it| format!("; memory {}{}", mib(it), limit.unwrap_or_default()));
    let summary = vitals.summary.as_deref().unwrap_or("too soon to tell the app's CPU");
    format!("{}{}", inert_line(summary), memory.unwrap_or_default())
}
