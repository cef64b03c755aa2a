//! One of the app's containers: which of its probes we front, and its part of the sidecar's config.

use std::{num::NonZeroU32, time::Duration};

use serde_json::Value;

use super::{
    container_settings::ContainerSettings,
    decision::{PlanError, PlanErrorKind},
    holds,
    json::{Get, items},
    load_balancer::LoadBalancer,
    pod::{is_probed, probe_field},
    probe::{Handler, OriginalProbe, Timing},
    readiness,
    record::Record,
    settings::{InjectSettings, Style},
    startup::{self, Placement, Startup},
};
use crate::{
    api::{
        duration,
        probe::{PerProbe, Probe},
    },
    config::{
        check_spec::DurationSpec,
        model::{ContainerSpec, DEFAULT_FAILURE_THRESHOLD, unplaced},
    },
};

pub struct GatedContainer {
    pub name: String,
    /// A JSON pointer to the container.
    pub at: String,
    pub originals: PerProbe<Option<OriginalProbe>>,
    /// The probes that the settings add, with no handler yet.
    pub added: PerProbe<Option<Value>>,
    pub own_settings: ContainerSettings,
    /// What the holds add to the liveness probe's timeout.
    pub hold_seconds: u64,
    /// For the probes that will point at us.
    pub styles: PerProbe<Option<Style>>,
    pub startup: Option<Startup>,
    pub was_given_a_limit: bool,
    /// What the settings say. [`GatedContainer::config`] adds what the probes say.
    pub spec: ContainerSpec,
}

/// Decides which probes of a pod's containers we front.
pub struct Chooser<'a> {
    pub settings: &'a InjectSettings,
    pub load_balancer: Option<LoadBalancer>,
    pub earlier: &'a Record,
    /// The pod with the probes that an earlier inject added, whose timing may have been changed since.
    pub with_added_probes: &'a Value,
}

impl Chooser<'_> {
    /// `notes` gets a line for each probe that can't be fronted.
    pub fn choose(
        &self,
        pod: &Value,
        notes: &mut Vec<String>,
    ) -> Result<Vec<GatedContainer>, PlanError> {
        let settings = self.settings;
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
            let name = container
                .at("name")
                .as_str()
                .ok_or_else(|| PlanErrorKind::UnnamedContainer.at(&at))?;
            if gated.iter().any(|earlier: &GatedContainer| earlier.name == name) {
                return Err(PlanErrorKind::DuplicateContainer(name.into()).at(at));
            }
            if settings.chooses_container(name) {
                gated.extend(self.read(container, name, at, notes)?);
                chosen += 1;
            }
        }
        // One app's progress says nothing about another's, which would be killed for standing still.
        let inherits_progress = |gated: &&GatedContainer| {
            // With `activity`, each has its own.
            gated.spec.progress.as_ref().is_some_and(|progress| progress.value.check().is_some())
                && settings.own(&gated.name, "progress").is_none()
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

    /// The load balancer for whose sake this probe stays as it is.
    fn reader_of(&self, probe: Probe, container: &Value) -> Option<LoadBalancer> {
        let reader = self.load_balancer.filter(|it| it.reads(probe, container));
        reader.filter(|_| !self.settings.insists_on(probe))
    }

    fn read(
        &self,
        container: &Value,
        name: &str,
        at: String,
        notes: &mut Vec<String>,
    ) -> Result<Option<GatedContainer>, PlanError> {
        let settings = self.settings;
        let mut earlier = items(self.with_added_probes.at("spec").at("containers"));
        let found = earlier.find(|it| it.at("name") == name).unwrap_or(container);
        let followed_liveness =
            self.earlier.containers.get(name).is_some_and(|was| was.readiness_follows_liveness);
        let bad_setting = |error| PlanErrorKind::Config(error).at(&at);
        let own_settings = settings.of_container(name).map_err(bad_setting)?;
        let (mut originals, mut styles, mut added) = (
            PerProbe::<Option<OriginalProbe>>::default(),
            PerProbe::<Option<Style>>::default(),
            PerProbe::<Option<Value>>::default(),
        );
        for probe in Probe::ALL {
            let (field, check) = (probe_field(probe), own_settings.check(probe));
            let is_added = check.is_some() && container.at(field).is_null();
            // The timing of our own readiness probe would not suit a check of the user's.
            let timing = found.at(field).as_object();
            let timing = timing.filter(|_| !(probe == Probe::Readiness && followed_liveness));
            added[probe] = is_added.then(|| timing.cloned().unwrap_or_default().into());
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
                Some(_) if let Some(reader) = self.reader_of(probe, container).filter(|_| check.is_none()) => {
                    notes.push(format!("{name}'s {field} stays, because {reader} takes its health check from it; if that has one of its own, name the probe in --probes"))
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
        if let (None, Some(liveness), Some(_)) =
            (&originals.readiness, &originals.liveness, styles.liveness)
            && settings.chooses_probe(Probe::Readiness)
        {
            let (field, style) = (probe_field(Probe::Readiness), settings.styles.readiness);
            let style = style.unwrap_or(Style::Http);
            let kept = found.get(field).filter(|_| followed_liveness).cloned();
            let probe = kept.unwrap_or_else(|| readiness::probe(style, &liveness.timing));
            let timing = Timing::read(&probe, &format!("{at}/{field}"))?;
            originals.readiness = Some(OriginalProbe { handler: Handler::FollowsLiveness, timing });
            (added.readiness, styles.readiness) = (Some(probe), Some(style));
        }
        let mut spec = settings.container_spec(name).map_err(bad_setting)?;
        let hold_seconds = holds::allow_time(&mut spec);
        let was_given_a_limit = startup::has_limit(&spec);
        let fronted = PerProbe::from_fn(|probe| styles[probe].is_some());
        let startup = startup::plan(&originals, fronted, &mut spec);
        let name = name.into();
        Ok(Some(GatedContainer {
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
        }))
    }
}

impl GatedContainer {
    /// The timing of a startupProbe that has moved into the gate.
    pub fn moved_startup(&self) -> Option<Timing> {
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

    /// Whether a probe in the grpc style has a command that the resident runs.
    pub fn has_resident_grpc(&self) -> bool {
        self.sent_probes().any(|(probe, style)| {
            style == Style::Grpc
                && self.originals[probe].as_ref().is_some_and(OriginalProbe::is_for_resident)
        })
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
    pub fn config(&self) -> ContainerSpec {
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
        let seconds = |count| {
            (count > 0).then_some(DurationSpec(Duration::from_secs(count).min(duration::MAX)))
        };
        let threshold = self.originals.liveness.as_ref().filter(|_| self.styles.liveness.is_some());
        let threshold = threshold.and_then(|it| u32::try_from(it.timing.threshold).ok());
        let startup_threshold = match self.startup.map(|startup| startup.placement) {
            Some(Placement::Stays { failure_threshold, .. }) if self.styles.startup.is_some() => {
                u32::try_from(failure_threshold).ok()
            }
            _ => None,
        };
        let mut unfronted = vec![Probe::Readiness, Probe::Liveness];
        unfronted.retain(|probe| self.styles[*probe].is_none());
        let spec = ContainerSpec {
            startup_failure_threshold: startup_threshold.and_then(NonZeroU32::new),
            unfronted_probes: (!unfronted.is_empty()).then_some(unfronted),
            startup: checks(Probe::Startup),
            exec_startup: is_wrapped(Probe::Startup).then_some(true),
            readiness: checks(Probe::Readiness),
            exec_readiness: is_wrapped(Probe::Readiness).then_some(true),
            liveness: checks(Probe::Liveness),
            startup_delay: self.moved_startup().and_then(|timing| seconds(timing.delay)),
            startup_period: self.moved_startup().and_then(|timing| seconds(timing.period)),
            readiness_follows_liveness: self.readiness_follows_liveness().then_some(true),
            liveness_failure_threshold: (threshold.filter(|it| *it != DEFAULT_FAILURE_THRESHOLD))
                .and_then(NonZeroU32::new),
            ..self.spec.clone()
        };
        // An exec probe works without the sidecar. The resident also reads the files that the
        // sidecar's user may not.
        let has_use = matches!(self.styles.liveness, Some(Style::Http | Style::Grpc))
            || spec.checks().any(|check| check.file.is_some());
        let standby = spec.standby.unwrap_or(has_use);
        ContainerSpec { standby: (!standby).then_some(false), ..spec }
    }

    pub fn readiness_follows_liveness(&self) -> bool {
        let readiness = self.originals.readiness.as_ref();
        readiness.is_some_and(|it| matches!(it.handler, Handler::FollowsLiveness))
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
    pub fn sent_probes(&self) -> impl Iterator<Item = (Probe, Style)> {
        let has_moved = |probe| probe == Probe::Startup && self.moved_startup().is_some();
        let sent = Probe::ALL.into_iter().filter(move |probe| !has_moved(*probe));
        sent.filter_map(|probe| Some((probe, self.styles[probe]?)))
    }
}
