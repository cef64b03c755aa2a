//! What the user is told of one container.

use super::{container::GatedContainer, holds};

impl GatedContainer {
    pub fn summary(&self) -> String {
        let mut facts =
            Vec::from_iter(self.sent_probes().map(|(probe, style)| format!("{probe} by {style}")));
        let config = self.config();
        if self.readiness_follows_liveness() {
            facts.push("a new readiness probe fails while we spare it a restart".into());
        } else if self.originals.readiness.is_none() && self.styles.liveness.is_some() {
            facts.push("it has no readiness probe, so it stays Ready while we spare it".into());
        }
        if config.checks().any(|check| check.exec.is_some()) {
            facts.push("a resident process runs the commands".into());
        } else if config.standby != Some(false) {
            facts.push("a resident process stands by".into());
        }
        for (flag, limit) in [
            ("--enforce-after", self.spec.enforce_after),
            ("--enforce-if-idle", self.spec.enforce_if_idle),
            ("--startup-deadline", self.spec.startup_deadline),
            ("--stall-timeout", self.spec.stall_timeout),
        ] {
            facts.extend(limit.map(|limit| format!("{flag} {}", String::from(limit))));
        }
        if self.was_given_a_limit && self.styles.liveness.is_none() && self.styles.startup.is_none()
        {
            facts
                .push("but no limit can act, since no liveness probe points at the sidecar".into());
        }
        let on_kill = self.own_settings.on_kill().map(|_| "--on-kill");
        let flags = Vec::from_iter(holds::flags(&self.spec).into_iter().chain(on_kill));
        facts.extend(flags.iter().copied().map(String::from));
        if !flags.is_empty() && self.styles.liveness.is_none() {
            facts.push("to no effect, since no liveness probe points at the sidecar".into());
        } else if self.spec.latch_on.is_some() && self.startup.is_some() {
            facts.push("but its startupProbe still sets the latch".into());
        }
        if self.misses_deadline_unasked() {
            facts.push(
                "but the deadline ends before the first probe comes, so liveness will fail once"
                    .into(),
            );
        }
        facts.extend(self.startup.map(|startup| startup.describe(self.spec.limits())));
        format!("{} ({})", self.name, facts.join(", "))
    }

    /// The gate checks the app only when a probe comes, so until then it can't see it ready.
    fn misses_deadline_unasked(&self) -> bool {
        let originals = self.sent_probes().filter_map(|(probe, _)| self.originals[probe].as_ref());
        let first = originals.map(|original| original.timing.delay).min();
        self.spec.limits().startup_deadline.is_some_and(|limit| Some(limit.as_secs()) <= first)
    }
}
