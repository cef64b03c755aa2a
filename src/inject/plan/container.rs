//! One of the app's containers: which of its probes we front, and how it is rewired.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    container_settings::ContainerSettings,
    decision::{PlanError, PlanErrorKind},
    holds, hook,
    image::Image,
    json::{Get, items, object_at, open, open_list},
    pod::{FOLDER, NAME, is_probed, probe_field},
    probe::{Handler, OriginalProbe, Route, THRESHOLD, Timing},
    record::{ContainerRecord, Record},
    resident,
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
    /// The probes that the settings add, with no handler yet.
    added: PerProbe<Option<Value>>,
    own_settings: ContainerSettings,
    /// What the holds add to the liveness probe's timeout.
    hold_seconds: u64,
    /// For the probes that will point at us.
    styles: PerProbe<Option<Style>>,
    startup: Option<Startup>,
    was_given_a_limit: bool,
    /// What the settings say. [`GatedContainer::config`] adds what the probes say.
    pub spec: ContainerSpec,
}

/// `found` has the probes that an earlier inject added, since their timing may have been changed.
/// `notes` gets a line for each probe that can't be fronted.
pub fn choose(
    pod: &Value,
    found: &Value,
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
    let (mut gated, mut chosen) = (Vec::new(), 0);
    for (index, container) in items(pod.at("spec").at("containers")).enumerate() {
        let at = format!("/spec/containers/{index}");
        let name =
            container.at("name").as_str().ok_or_else(|| PlanErrorKind::UnnamedContainer.at(&at))?;
        if gated.iter().any(|earlier: &GatedContainer| earlier.name == name) {
            return Err(PlanErrorKind::DuplicateContainer(name.into()).at(at));
        }
        if settings.chooses_container(name) {
            let found = items(found.at("spec").at("containers")).find(|it| it.at("name") == name);
            let containers = [container, found.unwrap_or(container)];
            gated.extend(GatedContainer::read(containers, name, at, settings, image, notes)?);
            chosen += 1;
        }
    }
    // One app's progress says nothing about another's, which would be killed for standing still.
    let inherits_progress = |gated: &&GatedContainer| {
        gated.spec.progress.is_some() && settings.own(&gated.name, "progress").is_none()
    };
    if gated.iter().filter(inherits_progress).count() > 1 {
        return Err(PlanErrorKind::AmbiguousProgress.at("/spec/containers"));
    }
    let is_for_all = |probe: &Probe| {
        gated.iter().any(|it| {
            it.own_settings.check(*probe).is_some()
                && settings.own(&it.name, probe.word()).is_none()
        })
    };
    match Probe::ALL.into_iter().find(is_for_all) {
        Some(probe) if chosen > 1 => {
            Err(PlanErrorKind::AmbiguousCheck(probe.word()).at("/spec/containers"))
        }
        _ => Ok(gated),
    }
}

impl GatedContainer {
    fn read(
        [container, found]: [&Value; 2],
        name: &str,
        at: String,
        settings: &InjectSettings,
        image: &Image,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, PlanError> {
        let bad_setting = |error| PlanErrorKind::Config(error).at(&at);
        let own_settings = settings.of_container(name).map_err(bad_setting)?;
        let (mut originals, mut styles, mut added) = (
            PerProbe::<Option<OriginalProbe>>::default(),
            PerProbe::default(),
            PerProbe::default(),
        );
        for probe in Probe::ALL {
            let (field, check) = (probe_field(probe), own_settings.check(probe));
            let is_added = check.is_some() && container.at(field).is_null();
            added[probe] =
                is_added.then(|| found.at(field).as_object().cloned().unwrap_or_default().into());
            let spec = added[probe].as_ref().unwrap_or(container.at(field));
            originals[probe] =
                OriginalProbe::read(spec, check, container, &format!("{at}/{field}"))?;
            match originals[probe]
                .as_mut()
                .filter(|_| check.is_some() || settings.chooses_probe(probe))
            {
                Some(OriginalProbe { handler: Handler::OtherHost, .. }) => {
                    notes.push(format!("{name}'s {} has a host, so it stays", probe_field(probe)))
                }
                Some(original) => {
                    // The exec style is chosen to do without the sidecar, which a resident can't.
                    if own_settings.is_resident() && settings.styles[probe] != Some(Style::Exec) {
                        original.give_to_resident(container);
                    }
                    styles[probe] = Some(original.style(settings.styles[probe]));
                }
                None => {}
            }
        }
        if styles == PerProbe::default() {
            return Ok(None);
        }
        let mut spec = settings.container_spec(name).map_err(bad_setting)?;
        let hold_seconds = holds::allow_time(&mut spec);
        let was_given_a_limit = startup::has_limit(&spec);
        let fronted = Fronted {
            probes: PerProbe::from_fn(|probe| styles[probe].is_some()),
            knows_startup_timing: !image.is_release_0_1,
        };
        let startup = startup::plan(&originals, &fronted, &mut spec);
        let name = name.into();
        let gated = Self {
            name,
            at,
            originals,
            added,
            own_settings,
            hold_seconds,
            styles,
            startup,
            was_given_a_limit,
            spec,
        };
        match gated.newer_than_release_0_1(image).filter(|_| image.is_release_0_1) {
            Some(feature) => Err(PlanErrorKind::OldImage(feature).at(gated.at)),
            None => Ok(Some(gated)),
        }
    }

    /// Something that was asked for, and that a sidecar of that release would refuse at its start.
    fn newer_than_release_0_1(&self, image: &Image) -> Option<&'static str> {
        let config = self.config(image);
        let has_heartbeat =
            config.checks().any(|it| it.file.as_ref().is_some_and(|it| it.max_age.is_some()));
        let others = [
            ("heartbeat files", has_heartbeat),
            ("the resident", config.checks().any(|check| check.exec.is_some())),
            ("--max-hold", config.max_hold.is_some()),
            (
                "--progress activity",
                config.progress.as_ref().is_some_and(|it| it.value.check().is_none()),
            ),
            ("--on-kill", self.own_settings.on_kill().is_some()),
        ];
        let others = others.into_iter().filter_map(|(feature, is_used)| is_used.then_some(feature));
        holds::flags(&config).into_iter().chain(others).next()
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
        originals.any(
            |original| matches!(&original.handler, Handler::App(check) if check.has_port(port)),
        )
    }

    /// Its part of the sidecar's config.
    pub fn config(&self, image: &Image) -> ContainerSpec {
        let handler = |probe| self.originals[probe].as_ref().map(|original| &original.handler);
        let checks = |probe| match handler(probe) {
            Some(Handler::App(check)) if self.tells_gate_of(probe) => {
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
        let originals = Probe::ALL.into_iter().filter_map(|probe| self.originals[probe].as_ref());
        if originals.into_iter().any(OriginalProbe::is_for_resident)
            || self.spec.checks().any(|it| it.exec.is_some())
        {
            facts.push("its PID 1 gains a child that runs the commands".into());
        }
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

    pub fn rewire(
        &self,
        pod: &mut Value,
        settings: &InjectSettings,
        image: &Image,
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
            let container = object_at(pod, &self.at)?;
            match (placement, &self.added[probe]) {
                (Some(Placement::Moves), added) => {
                    if added.is_none() {
                        was.removed_startup_probe = container.shift_remove(field);
                    }
                    continue;
                }
                (_, Some(added)) => {
                    open(container, field, added.clone(), &mut was.blanks);
                    was.added_probes.push(field.into());
                }
                _ => {}
            }
            let extra = self.extra_seconds(probe, original);
            was.set_extra_seconds(probe, extra);
            let spec = object_at(pod, &format!("{}/{field}", self.at))?;
            let mut before = original.redirect(spec, probe, style, &route, extra);
            if let Some(Placement::Stays { failure_threshold, .. }) = placement
                && failure_threshold != original.timing.threshold
            {
                let old = spec.insert(THRESHOLD.into(), failure_threshold.into());
                before.extend(old.map(|old| (THRESHOLD.into(), old)));
                was.startup_threshold = Some(failure_threshold);
            }
            was.probes.insert(field.into(), before);
        }
        self.add_hooks(pod, image, &route, &mut was)?;
        let mounts =
            open_list(object_at(pod, &self.at)?, &self.at, "volumeMounts", &mut was.blanks)?;
        mounts.push(json!({"name": NAME, "mountPath": FOLDER}));
        record.containers.insert(self.name.clone(), was);
        Ok(())
    }

    /// The time that the probe needs beyond its own check's, and beyond the usual headroom.
    fn extra_seconds(&self, probe: Probe, original: &OriginalProbe) -> u64 {
        let for_other_checks = match probe {
            Probe::Startup => 0,
            // Until the latch is set, readiness begins with the startup check that has moved.
            Probe::Readiness => self.moved_startup().map_or(0, |startup| startup.timeout),
            Probe::Liveness => self.hold_seconds,
        };
        for_other_checks + if original.is_for_resident() { resident::EXTRA_SECONDS } else { 0 }
    }

    fn add_hooks(
        &self,
        pod: &mut Value,
        image: &Image,
        route: &Route,
        was: &mut ContainerRecord,
    ) -> Result<(), PlanError> {
        let container = pod.pointer(&self.at).unwrap_or(&Value::Null);
        let mut poststart = route.command(&["poststart"]);
        if !image.is_release_0_1 {
            poststart.extend(hook::termination_log_flags(container));
        }
        let liveness = self.originals.liveness.as_ref().filter(|_| self.styles.liveness.is_some());
        let prestop = self.own_settings.on_kill().zip(liveness).map(|(on_kill, liveness)| {
            let probe = container.at(probe_field(Probe::Liveness));
            hook::prestop(on_kill, liveness.timing.threshold, probe, pod, route)
        });
        was.post_start = hook::wrap(pod, &self.at, "postStart", poststart, was)?;
        if let Some(prestop) = prestop {
            was.pre_stop = hook::wrap(pod, &self.at, "preStop", prestop, was)?;
        }
        Ok(())
    }
}
