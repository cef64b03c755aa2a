//! One of the app's containers: which of its probes we front, and how it is rewired.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    decision::{PlanError, PlanErrorKind},
    hook,
    image::Image,
    json::{Get, items, object_at, open_list},
    pod::{FOLDER, NAME, is_probed, probe_field},
    probe::{Handler, OriginalProbe, Route, THRESHOLD, Timing},
    record::{ContainerRecord, Record},
    settings::{InjectSettings, Style},
    startup::{self, Fronted, Placement, Startup},
};
use crate::{
    api::probe::{PerProbe, Probe},
    config::{
        check_spec::DurationSpec,
        model::{ContainerSpec, unplaced},
    },
};

pub struct GatedContainer {
    pub name: String,
    /// A JSON pointer to the container.
    pub at: String,
    originals: PerProbe<Option<OriginalProbe>>,
    /// For the probes that will point at us.
    styles: PerProbe<Option<Style>>,
    startup: Option<Startup>,
    was_given_a_limit: bool,
    /// What the settings say. [`GatedContainer::config`] adds what the probes say.
    pub spec: ContainerSpec,
}

/// `notes` gets a line for each probe that can't be fronted.
pub fn choose(
    pod: &Value,
    settings: &InjectSettings,
    image: &Image,
    notes: &mut Vec<String>,
) -> Result<Vec<GatedContainer>, PlanError> {
    for sidecar in items(pod.at("spec").at("initContainers")) {
        let name = sidecar.at("name").as_str().unwrap_or_default();
        if settings.chooses_container(name) && is_probed(sidecar) {
            notes.push(format!(
                "init container {name} starts before us, so it keeps its own probes"
            ));
        }
    }
    let mut gated = Vec::new();
    for (index, container) in items(pod.at("spec").at("containers")).enumerate() {
        let at = format!("/spec/containers/{index}");
        let name =
            container.at("name").as_str().ok_or_else(|| PlanErrorKind::UnnamedContainer.at(&at))?;
        if gated.iter().any(|earlier: &GatedContainer| earlier.name == name) {
            return Err(PlanErrorKind::DuplicateContainer(name.into()).at(at));
        }
        if settings.chooses_container(name) {
            gated.extend(GatedContainer::read(container, name, at, settings, image, notes)?);
        }
    }
    // One app's progress says nothing about another's, which would be killed for standing still.
    let inherits_progress = |gated: &&GatedContainer| {
        gated.spec.progress.is_some() && settings.own(&gated.name, "progress").is_none()
    };
    if gated.iter().filter(inherits_progress).count() > 1 {
        return Err(PlanErrorKind::AmbiguousProgress.at("/spec/containers"));
    }
    Ok(gated)
}

impl GatedContainer {
    fn read(
        container: &Value,
        name: &str,
        at: String,
        settings: &InjectSettings,
        image: &Image,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, PlanError> {
        let (mut originals, mut styles) =
            (PerProbe::<Option<OriginalProbe>>::default(), PerProbe::default());
        for probe in Probe::ALL {
            originals[probe] = OriginalProbe::read(container, probe, &at)?;
            match originals[probe].as_ref().filter(|_| settings.chooses_probe(probe)) {
                Some(OriginalProbe { handler: Handler::OtherHost, .. }) => {
                    notes.push(format!("{name}'s {} has a host, so it stays", probe_field(probe)))
                }
                Some(original) => styles[probe] = Some(original.style(settings.styles[probe])),
                None => {}
            }
        }
        if styles == PerProbe::default() {
            return Ok(None);
        }
        let mut spec =
            settings.container_spec(name).map_err(|e| PlanErrorKind::Config(e).at(&at))?;
        let was_given_a_limit = startup::has_limit(&spec);
        let fronted = Fronted {
            probes: PerProbe::from_fn(|probe| styles[probe].is_some()),
            knows_startup_timing: !image.is_release_0_1,
        };
        let startup = startup::plan(&originals, &fronted, &mut spec);
        let name = name.into();
        Ok(Some(Self { name, at, originals, styles, startup, was_given_a_limit, spec }))
    }

    /// The timing of a startupProbe that has moved into the gate.
    fn moved_startup(&self) -> Option<Timing> {
        self.startup
            .filter(|startup| startup.placement == Placement::Moves)
            .map(|startup| startup.timing)
    }

    /// Changes the grpc style to http, and says whether a probe had it.
    pub fn avoid_grpc(&mut self) -> bool {
        let had_grpc = self.has_grpc();
        for probe in Probe::ALL {
            self.styles[probe] =
                self.styles[probe].map(|it| if it == Style::Grpc { Style::Http } else { it });
        }
        had_grpc
    }

    pub fn has_grpc(&self) -> bool {
        self.sent_probes().any(|(_, style)| style == Style::Grpc)
    }

    pub fn checks_port(&self, port: u16) -> bool {
        let mut originals =
            Probe::ALL.into_iter().filter_map(|probe| self.originals[probe].as_ref());
        originals.any(|original| matches!(original.handler, Handler::App { port: checked, .. } if checked == u64::from(port)))
    }

    /// Its part of the sidecar's config.
    pub fn config(&self, image: &Image) -> ContainerSpec {
        let handler = |probe| self.originals[probe].as_ref().map(|original| &original.handler);
        let checks = |probe| match handler(probe) {
            Some(Handler::App { check, .. }) if self.tells_gate_of(probe) => {
                Some(vec![unplaced(*check.clone())])
            }
            _ => None,
        };
        let is_wrapped = |probe| {
            self.styles[probe].is_some() && matches!(handler(probe), Some(Handler::Command(_)))
        };
        let seconds = |count| (count > 0).then_some(DurationSpec(Duration::from_secs(count)));
        ContainerSpec {
            startup: checks(Probe::Startup),
            exec_startup: (is_wrapped(Probe::Startup) && !image.is_release_0_1).then_some(true),
            readiness: checks(Probe::Readiness),
            exec_readiness: is_wrapped(Probe::Readiness).then_some(true),
            liveness: checks(Probe::Liveness),
            startup_delay: self.moved_startup().and_then(|timing| seconds(timing.delay)),
            startup_period: self.moved_startup().and_then(|timing| seconds(timing.period)),
            ..self.spec.clone()
        }
    }

    /// A probe that we don't front is in the config too, since it still tells when the app has
    /// been ready. There are two exceptions.
    fn tells_gate_of(&self, probe: Probe) -> bool {
        let is_fronted = |probe| self.styles[probe].is_some();
        match probe {
            _ if is_fronted(probe) => true,
            // Our readiness would run the startup check again, which may pass only once.
            Probe::Startup => !is_fronted(Probe::Readiness),
            // The gate would take it for a probe of ours, and let a pause pass the startupProbe.
            Probe::Readiness => !is_fronted(Probe::Startup),
            Probe::Liveness => true,
        }
    }

    /// The fronted probes that the kubelet will still send.
    fn sent_probes(&self) -> impl Iterator<Item = (Probe, Style)> {
        let has_moved = |probe| probe == Probe::Startup && self.moved_startup().is_some();
        let sent = Probe::ALL.into_iter().filter(move |probe| !has_moved(*probe));
        sent.filter_map(|probe| Some((probe, self.styles[probe]?)))
    }

    pub fn summary(&self) -> String {
        let mut facts =
            Vec::from_iter(self.sent_probes().map(|(probe, style)| format!("{probe} by {style}")));
        for (flag, limit) in [
            ("--enforce-after", self.spec.enforce_after),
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

    pub fn rewire(
        &self,
        pod: &mut Value,
        settings: &InjectSettings,
        is_one_of_several: bool,
        record: &mut Record,
    ) -> Result<(), PlanError> {
        let route =
            Route { port: settings.port(), container: is_one_of_several.then_some(&self.name) };
        let mut was = ContainerRecord::default();
        for probe in Probe::ALL {
            let (Some(original), Some(style)) = (&self.originals[probe], self.styles[probe]) else {
                continue;
            };
            let field = probe_field(probe);
            let placement =
                self.startup.filter(|_| probe == Probe::Startup).map(|startup| startup.placement);
            if placement == Some(Placement::Moves) {
                was.removed_startup_probe = object_at(pod, &self.at)?.shift_remove(field);
                continue;
            }
            // Until the latch is set, readiness begins with the startup check that has moved.
            let extra = self.moved_startup().filter(|_| probe == Probe::Readiness);
            let extra = extra.map(|startup| startup.timeout);
            was.readiness_extra_seconds = was.readiness_extra_seconds.or(extra);
            let spec = object_at(pod, &format!("{}/{field}", self.at))?;
            let mut before =
                original.redirect(spec, probe, style, &route, extra.unwrap_or_default());
            if let Some(Placement::Stays { failure_threshold, .. }) = placement
                && failure_threshold != original.timing.threshold
            {
                let old = spec.insert(THRESHOLD.into(), failure_threshold.into());
                before.extend(old.map(|old| (THRESHOLD.into(), old)));
                was.startup_threshold = Some(failure_threshold);
            }
            was.probes.insert(field.into(), before);
        }
        was.post_start =
            hook::wrap(pod, &self.at, "postStart", route.command(&["poststart"]), &mut was)?;
        let mounts =
            open_list(object_at(pod, &self.at)?, &self.at, "volumeMounts", &mut was.blanks)?;
        mounts.push(json!({"name": NAME, "mountPath": FOLDER}));
        record.containers.insert(self.name.clone(), was);
        Ok(())
    }
}
