//! One of the app's containers: which of its probes we redirect, its part of the sidecar's config, and
//! the changes to the container itself.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use gate::LatchOn;
use model::{
    PerProbe, Probe,
    config::{Condition, ContainerSpec, DurationSpec, RawSettings, timeouts, unplaced},
    duration,
};
use serde_json::{Value, json};

use super::{
    cluster::LoadBalancer,
    decision::{PlanError, PlanErrorKind},
    json::{object_at, open, open_list, value_at, without_nulls},
    mesh::is_proxy,
    original::{Original, OriginalContainer},
    probe::{self, ProbePlan, Route, THRESHOLD, Target, Timing},
    settings::{self, ContainerSettings, InjectSettings, Style},
    startup::{self, Placement, Startup},
};
use crate::view::{BINARY, Container, FOLDER, NAME, Pod, STATE_SUBFOLDER, probe_field};

/// On a pod, these are meant for any container that has a liveness probe.
const ASKING_SETTINGS: [&str; 4] = ["latch-on", "hold-when", "depends-on", "on-kill"];

/// Decides which probes of a pod's containers we redirect.
pub(crate) struct Chooser<'a> {
    /// The pod without us.
    pub template: &'a Value,
    pub pod: &'a Pod,
    pub settings: &'a InjectSettings,
    pub load_balancer: Option<LoadBalancer>,
    pub earlier: &'a Original,
    /// The pod with the probes that an earlier inject added, whose timing may have been changed since.
    pub with_added_probes: &'a Value,
    /// The settings that were given for this pod, and not for its namespace or for all.
    pub of_pod: RawSettings,
    /// Someone has labelled or injected this very pod.
    pub is_asked_for: bool,
}

impl<'a> Chooser<'a> {
    /// `not_redirected` gets a line for each probe that can't be redirected, and `not_asked` one for each
    /// container that keeps its liveness probe until someone asks.
    pub(crate) fn choose(
        &self,
        not_redirected: &mut Vec<String>,
        not_asked: &mut Vec<String>,
    ) -> Result<Vec<GatedContainer<'a>>, PlanError> {
        let (settings, spec) = (self.settings, &self.pod.spec);
        for container @ Container { name, .. } in &spec.init_containers {
            if settings.chooses_container(name) && container.is_probed() {
                not_redirected.push(format!(
                    "init container {name} starts before us, so it keeps its own probes"
                ));
            }
        }
        let (mut gated, mut names) = (Vec::new(), BTreeSet::new());
        for (index, container @ Container { name, .. }) in spec.containers.iter().enumerate() {
            let at = format!("/spec/containers/{index}");
            if name.is_empty() {
                return Err(PlanErrorKind::UnnamedContainer.located_at(at));
            } else if !names.insert(name) {
                return Err(PlanErrorKind::DuplicateContainer(name.clone()).located_at(at));
            } else if !settings.chooses_container(name) {
                continue;
            } else if self.is_wanted(container) {
                gated.extend(self.read(container, at, not_redirected)?);
            } else {
                not_asked.push(settings::how_to_ask(name));
            }
        }
        self.refuse_ambiguous_settings(&gated).map(|()| gated)
    }

    /// A container with only a liveness probe is Ready from its start. The latch would need a readiness
    /// probe of ours, which could keep a healthy pod out of service. So someone has to ask for it.
    fn is_wanted(&self, container: &Container) -> bool {
        let (settings, name) = (self.settings, &*container.name);
        let has_only_liveness = container.liveness_probe.is_some()
            && container.readiness_probe.is_none()
            && container.startup_probe.is_none();
        let mut apps = self.pod.spec.containers.iter().filter(|it| !is_proxy(&it.name));
        let none_has_readiness = !apps.any(|it| it.readiness_probe.is_some());
        let is_set = |(key, text): (&String, &String)| {
            let is_for_a_gate = none_has_readiness && settings::is_of_a_container(key);
            (is_for_a_gate || ASKING_SETTINGS.contains(&&**key))
                && !["none", "false", "ready"].contains(&text.trim())
        };
        !has_only_liveness
            // Its boot may depend on the latch by now.
            || self.earlier.containers.contains_key(name)
            || settings.names(name)
            || settings.of_container(name).is_ok_and(|it| it.has_a_check())
            || self.of_pod.iter().any(is_set)
            || (self.is_asked_for && none_has_readiness)
    }

    /// A check or a source of progress is about one app, so it can't be meant for several.
    fn refuse_ambiguous_settings(&self, gated: &[GatedContainer]) -> Result<(), PlanError> {
        let inherits =
            |it: &GatedContainer, setting| self.settings.own(&it.container.name, setting).is_none();
        // With `activity`, each container has progress of its own.
        let shares_progress = gated
            .iter()
            .filter(|it| inherits(it, "progress"))
            .filter_map(|it| it.spec.progress.as_ref()?.value.check());
        if shares_progress.count() > 1 {
            return Err(PlanErrorKind::AmbiguousProgress.located_at("/spec/containers"));
        }
        let is_for_all = |probe: &Probe| {
            gated
                .iter()
                .any(|it| it.own_settings.checks[*probe].is_some() && inherits(it, probe.word()))
        };
        let chosen =
            self.pod.spec.containers.iter().filter(|it| self.settings.chooses_container(&it.name));
        match Probe::ALL.into_iter().find(is_for_all) {
            Some(probe) if chosen.count() > 1 => {
                Err(PlanErrorKind::AmbiguousCheck(probe.word()).located_at("/spec/containers"))
            }
            _ => Ok(()),
        }
    }

    /// `None` if none of its probes will point at us.
    fn read(
        &self,
        container: &'a Container,
        at: String,
        not_redirected: &mut Vec<String>,
    ) -> Result<Option<GatedContainer<'a>>, PlanError> {
        let (settings, bad_setting) =
            (self.settings, |error| PlanErrorKind::Config(error).located_at(&at));
        let own_settings = settings.of_container(&container.name).map_err(bad_setting)?;
        let mut probes = PerProbe::<Option<ProbePlan>>::default();
        for probe in Probe::ALL {
            probes[probe] = self.read_probe(probe, container, &at, &own_settings)?;
            let Some(plan) = &mut probes[probe] else { continue };
            let is_replaced = own_settings.checks[probe].is_some();
            if !is_replaced && !settings.chooses_probe(probe) {
                continue;
            }
            if !is_replaced && let Some(why) = self.why_it_stays(probe, plan, container) {
                not_redirected.push(format!("{}'s {} {why}", container.name, probe_field(probe)));
                continue;
            }
            // A user chooses the exec style so that the probe works while the sidecar is down. A resident
            // takes its commands from the sidecar, so such a probe is not given to it.
            if own_settings.is_resident() && settings.styles[probe] != Some(Style::Exec) {
                plan.give_to_resident(container);
            }
            plan.choose_style(settings.styles[probe]);
        }
        if Probe::ALL
            .into_iter()
            .all(|probe| probes[probe].as_ref().is_none_or(|it| it.style.is_none()))
        {
            return Ok(None);
        }
        if let (None, Some(liveness @ ProbePlan { style: Some(_), .. })) =
            (&probes.readiness, &probes.liveness)
            && settings.chooses_probe(Probe::Readiness)
        {
            let (style, at) =
                (settings.styles.readiness.unwrap_or(Style::Http), format!("{at}/readinessProbe"));
            let was_ours = self.followed_liveness(container);
            let mut kept =
                if was_ours { self.with_added_probes.pointer(&at).cloned() } else { None };
            // Release 0.3 wrote a threshold of 1, with which one lost probe made the pod unready.
            if self.earlier.is_of_release("0.3")
                && let Some(Value::Object(kept)) = &mut kept
                && let Some(threshold) = kept.get_mut(THRESHOLD).filter(|it| **it == 1)
            {
                *threshold = 2.into();
            }
            probes.readiness = Some(ProbePlan::following(liveness, style, kept.as_ref(), &at)?);
        }
        let mut spec = settings.container_spec(&container.name).map_err(bad_setting)?;
        let was_given_a_limit = spec.has_limit();
        let startup = startup::plan(&probes, &mut spec);
        let mut gated = GatedContainer {
            container,
            at,
            probes,
            own_settings,
            startup,
            was_given_a_limit,
            spec,
        };
        gated.spec = gated.complete_spec();
        Ok(Some(gated))
    }

    /// `None` if the container has no such probe, and no setting adds one.
    fn read_probe(
        &self,
        probe: Probe,
        container: &Container,
        at: &str,
        own_settings: &ContainerSettings,
    ) -> Result<Option<ProbePlan>, PlanError> {
        let (at, check) =
            (format!("{at}/{}", probe_field(probe)), own_settings.checks[probe].as_ref());
        let original = value_at(self.template, &at);
        if !original.is_null() {
            return ProbePlan::read(original, check, container, &at).map(Some);
        }
        let Some(check) = check else { return Ok(None) };
        // The timing of our own readiness probe would not suit a check of the user's.
        let was_ours = probe == Probe::Readiness && self.followed_liveness(container);
        let kept = if was_ours { None } else { value_at(self.with_added_probes, &at).as_object() };
        let added = Value::from(kept.cloned().unwrap_or_default());
        let plan = ProbePlan::read(&added, Some(check), container, &at)?;
        Ok(Some(ProbePlan { added: Some(added), ..plan }))
    }

    fn why_it_stays(
        &self,
        probe: Probe,
        plan: &ProbePlan,
        container: &Container,
    ) -> Option<String> {
        if matches!(plan.target, Target::OtherHost) {
            return Some("has a host, so it stays".into());
        }
        let reader = self
            .load_balancer
            .filter(|it| it.reads(probe, container) && !self.settings.insists_on(probe))?;
        Some(format!(
            "stays, because {reader} takes its health check from it; if that has one of its own, name the probe in the setting `probes`"
        ))
    }

    /// Whether an earlier inject gave it a readiness probe that follows liveness.
    fn followed_liveness(&self, container: &Container) -> bool {
        self.earlier
            .containers
            .get(&container.name)
            .is_some_and(|was| was.readiness_follows_liveness)
    }
}

/// A container that can write beside the state could replace it, and so tell the others what to run.
pub(crate) fn state_dir(gated: &[GatedContainer]) -> &'static str {
    match gated.len() > 1 && gated.iter().any(GatedContainer::writes_to_our_folder) {
        true => STATE_SUBFOLDER,
        false => FOLDER,
    }
}

/// A container that will have a gate in the sidecar.
pub(crate) struct GatedContainer<'a> {
    pub container: &'a Container,
    /// A JSON pointer to it.
    pub at: String,
    /// Its part of the sidecar's config.
    pub spec: ContainerSpec,
    probes: PerProbe<Option<ProbePlan>>,
    own_settings: ContainerSettings,
    startup: Option<Startup>,
    was_given_a_limit: bool,
}

impl GatedContainer<'_> {
    /// Adds what the probes say to the spec that the settings have given.
    fn complete_spec(&self) -> ContainerSpec {
        let checks = |probe| {
            let check = self.probes[probe].as_ref()?.check()?;
            self.tells_gate_of(probe).then(|| vec![unplaced(check.clone())])
        };
        let is_wrapped =
            |probe| matches!(self.redirected(probe)?.target, Target::Command(_)).then_some(true);
        let seconds = |count| {
            (count > 0).then_some(DurationSpec(Duration::from_secs(count).min(duration::MAX)))
        };
        let threshold = |count: u64| NonZeroU32::new(count.try_into().ok()?);
        let startup_threshold = match self.startup.map(|startup| startup.placement) {
            Some(Placement::Stays { failure_threshold, .. }) => {
                self.redirected(Probe::Startup).and(threshold(failure_threshold))
            }
            _ => None,
        };
        let liveness = self.redirected(Probe::Liveness);
        let mut not_redirected = vec![Probe::Readiness, Probe::Liveness];
        not_redirected.retain(|probe| self.redirected(*probe).is_none());
        let mut spec = ContainerSpec {
            startup: checks(Probe::Startup),
            exec_startup: is_wrapped(Probe::Startup),
            readiness: checks(Probe::Readiness),
            exec_readiness: is_wrapped(Probe::Readiness),
            liveness: checks(Probe::Liveness),
            startup_delay: self.moved_startup().and_then(|timing| seconds(timing.delay)),
            startup_period: self.moved_startup().and_then(|timing| seconds(timing.period)),
            readiness_follows_liveness: self.readiness_follows_liveness().then_some(true),
            liveness_failure_threshold: liveness.and_then(|it| threshold(it.timing.threshold)),
            startup_failure_threshold: startup_threshold,
            probes_not_redirected: (!not_redirected.is_empty()).then_some(not_redirected),
            ..self.spec.clone()
        };
        // This hold is often given to a whole namespace, and must bring no token where it can't act.
        if liveness.is_none()
            && let Some(conditions) = &mut spec.hold_when
            && conditions.0.remove(&Condition::Peers)
        {
            spec.hold_when.take_if(|conditions| conditions.0.is_empty());
        }
        for dependency in spec.depends_on.iter_mut().flatten() {
            dependency.value.timeout = Some(DurationSpec(timeouts::HOLD_CHECK));
        }
        // An exec probe works without the sidecar, so it needs no standby. But the resident also
        // reads the files that the sidecar's user may not.
        let has_use = liveness.is_some_and(|it| it.style != Some(Style::Exec))
            || spec.checks().any(|check| check.file.is_some());
        spec.standby = (!spec.standby.unwrap_or(has_use)).then_some(false);
        spec
    }

    /// A probe that we don't redirect is in the config too, since it still tells when the app has
    /// been ready. There are two exceptions.
    fn tells_gate_of(&self, probe: Probe) -> bool {
        let is_redirected = |probe| self.redirected(probe).is_some();
        match probe {
            _ if is_redirected(probe) => true,
            // Our readiness would run the startup check again, which may pass only once.
            Probe::Startup => !is_redirected(Probe::Readiness),
            // The gate would take it for a probe of ours, and let a pause pass the startupProbe.
            Probe::Readiness => !is_redirected(Probe::Startup),
            Probe::Liveness => true,
        }
    }

    /// Points the container's probes and hooks at us, and returns what they were.
    pub(crate) fn rewire(
        &self,
        template: &mut Value,
        pod: &Pod,
        route: &Route,
    ) -> Result<OriginalContainer, PlanError> {
        let mut was = OriginalContainer::default();
        was.readiness_follows_liveness = self.readiness_follows_liveness();
        if self.moved_startup().is_some() && self.container.startup_probe.is_some() {
            was.removed_startup_probe =
                object_at(template, &self.at)?.shift_remove(probe_field(Probe::Startup));
        }
        for (probe, plan, style) in self.sent_probes() {
            let field = probe_field(probe);
            if let Some(added) = &plan.added {
                open(object_at(template, &self.at)?, field, added.clone(), &mut was.blanks);
                was.added_probes.push(field.into());
            }
            let extra = timeouts::extra_seconds(&self.spec, probe);
            was.set_extra_seconds(probe, extra);
            let spec = object_at(template, &format!("{}/{field}", self.at))?;
            let mut before = plan.redirect(spec, probe, style, route, extra);
            if let (Probe::Startup, Some(Placement::Stays { failure_threshold, .. })) =
                (probe, self.startup.map(|it| it.placement))
                && failure_threshold != plan.timing.threshold
            {
                let old = spec.insert(THRESHOLD.into(), failure_threshold.into());
                before.extend(old.map(|old| (THRESHOLD.into(), old)));
                was.startup_threshold = Some(failure_threshold);
            }
            was.probes.insert(field.into(), before);
        }
        let poststart = probe::poststart(self.container, route);
        was.post_start = probe::wrap(template, &self.at, "postStart", poststart, &mut was)?;
        if let Some((on_kill, liveness)) =
            self.own_settings.on_kill.as_ref().zip(self.redirected(Probe::Liveness))
        {
            let prestop =
                probe::prestop(on_kill, liveness.timing.threshold, self.container, pod, route);
            was.pre_stop = probe::wrap(template, &self.at, "preStop", prestop, &mut was)?;
        }
        open_list(object_at(template, &self.at)?, &self.at, "volumeMounts", &mut was.blanks)?
            .extend(self.mounts(route));
        Ok(was)
    }

    /// The folder has the binary that each container's hook runs, and the socket and the checks that
    /// tell its resident what to run. So where several containers share it, they may write only to
    /// the parts that are meant for them. One that keeps a file of its own there gets the folder
    /// writable, with the binary and the state read-only on top.
    fn mounts(&self, Route { container, state_dir, .. }: &Route) -> Vec<Value> {
        let mount = |path: &str, is_read_only: bool| {
            let part = path.strip_prefix(FOLDER).and_then(|rest| rest.strip_prefix('/'));
            without_nulls(
                json!({"name": NAME, "mountPath": path, "subPath": part, "readOnly": is_read_only.then_some(true)}),
            )
        };
        let mut mounts = match (container, self.writes_to_our_folder()) {
            (None, _) => return vec![mount(FOLDER, false)],
            (Some(_), false) => vec![mount(FOLDER, true)],
            (Some(_), true) => {
                vec![mount(FOLDER, false), mount(BINARY, true), mount(state_dir, true)]
            }
        };
        mounts
            .extend(["markers", "dumps"].map(|name| mount(&format!("{state_dir}/{name}"), false)));
        mounts
    }

    /// Changes the grpc style to http.
    pub(crate) fn avoid_grpc(&mut self) {
        for probe in Probe::ALL {
            if let Some(plan) =
                self.probes[probe].as_mut().filter(|it| it.style == Some(Style::Grpc))
            {
                plan.style = Some(Style::Http);
            }
        }
    }

    /// What the user is told of this container.
    pub(crate) fn summary(&self) -> String {
        let (spec, holds) = (&self.spec, self.spec.holds());
        let has_liveness = self.redirected(Probe::Liveness).is_some();
        let mut facts = Vec::from_iter(
            self.sent_probes().map(|(probe, _, style)| format!("{probe} by {style}")),
        );
        if self.readiness_follows_liveness() {
            facts.push("a new readiness probe fails while we spare it a restart".into());
        } else if self.probes.readiness.is_none() && has_liveness {
            facts.push("it has no readiness probe, so it stays Ready while we spare it".into());
        }
        if spec.checks().any(|check| check.exec.is_some()) {
            facts.push("a resident process runs the commands".into());
        } else if spec.standby != Some(false) {
            facts.push("a resident process stands by".into());
        }
        for (flag, limit) in [
            ("--enforce-after", spec.enforce_after),
            ("--enforce-if-idle", spec.enforce_if_idle),
            ("--startup-deadline", spec.startup_deadline),
            ("--stall-timeout", spec.stall_timeout),
        ] {
            facts.extend(limit.map(|limit| format!("{flag} {}", String::from(limit))));
        }
        if self.was_given_a_limit && !has_liveness && self.redirected(Probe::Startup).is_none() {
            facts
                .push("but no limit can act, since no liveness probe points at the sidecar".into());
        }
        // The values are left out, because a check's URL or a command may hold a secret.
        let flags = [
            ("--depends-on", holds.dependency),
            ("--hold-when busy", holds.busy),
            ("--hold-when progress", holds.progress),
            ("--hold-when peers", holds.peers),
            ("--observe", holds.observe),
            ("--latch-on live", spec.latch_on == Some(LatchOn::Live)),
            ("--on-kill", self.own_settings.on_kill.is_some()),
        ];
        facts.extend(flags.iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| (*flag).into()));
        if flags.iter().any(|(_, is_on)| *is_on) && !has_liveness {
            facts.push("to no effect, since no liveness probe points at the sidecar".into());
        } else if spec.latch_on.is_some() && self.startup.is_some() {
            facts.push("but its startupProbe still sets the latch".into());
        }
        // The gate checks the app only when a probe comes, so until then it can't see it ready.
        let first_probe = self.sent_probes().map(|(_, plan, _)| plan.timing.delay).min();
        if spec.limits().startup_deadline.is_some_and(|limit| Some(limit.as_secs()) <= first_probe)
        {
            facts.push(
                "but the deadline ends before the first probe comes, so liveness will fail once"
                    .into(),
            );
        }
        facts.extend(self.startup.map(|startup| startup.describe(spec.limits())));
        format!("{} ({})", self.container.name, facts.join(", "))
    }

    pub(crate) fn asks_controller(&self) -> bool {
        self.spec.holds().peers
    }

    pub(crate) fn grpc_probes(&self) -> impl Iterator<Item = &ProbePlan> {
        self.sent_probes().filter(|(.., style)| *style == Style::Grpc).map(|(_, plan, _)| plan)
    }

    pub(crate) fn is_probed_on_our_port(&self) -> bool {
        self.sent_probes().any(|(.., style)| style != Style::Exec)
    }

    pub(crate) fn checks_port(&self, port: u16) -> bool {
        let mut checks =
            Probe::ALL.into_iter().filter_map(|probe| self.probes[probe].as_ref()?.check());
        checks.any(|check| check.has_port(port))
    }

    /// Whether the app keeps a heartbeat or its progress in our folder.
    fn writes_to_our_folder(&self) -> bool {
        self.spec
            .checks()
            .filter_map(|check| check.file.as_ref())
            .any(|file| file.path.starts_with(FOLDER))
    }

    fn redirected(&self, probe: Probe) -> Option<&ProbePlan> {
        self.probes[probe].as_ref().filter(|plan| plan.style.is_some())
    }

    /// The redirected probes that the kubelet will still send.
    fn sent_probes(&self) -> impl Iterator<Item = (Probe, &ProbePlan, Style)> {
        let sent = Probe::ALL
            .into_iter()
            .filter(|probe| *probe != Probe::Startup || self.moved_startup().is_none());
        sent.filter_map(|probe| {
            self.probes[probe].as_ref().and_then(|plan| Some((probe, plan, plan.style?)))
        })
    }

    /// The timing of a startupProbe that has moved into the gate.
    fn moved_startup(&self) -> Option<Timing> {
        self.startup
            .filter(|startup| startup.placement == Placement::Moves)
            .map(|startup| startup.timing)
    }

    fn readiness_follows_liveness(&self) -> bool {
        matches!(self.probes.readiness, Some(ProbePlan { target: Target::FollowsLiveness, .. }))
    }
}
