//! Points a container's probes and hooks at us, and records what they were.

use serde_json::{Value, json};

use super::{
    container::GatedContainer,
    decision::PlanError,
    hook,
    json::{Get, object_at, open, open_list},
    pod::{FOLDER, NAME, probe_field},
    probe::{OriginalProbe, Route, THRESHOLD},
    record::{ContainerRecord, Record},
    resident,
    settings::InjectSettings,
    startup::Placement,
};
use crate::api::probe::Probe;

impl GatedContainer {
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
        was.readiness_follows_liveness = self.readiness_follows_liveness();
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
        self.add_hooks(pod, &route, &mut was)?;
        let mounts =
            open_list(object_at(pod, &self.at)?, &self.at, "volumeMounts", &mut was.blanks)?;
        mounts.extend(self.mounts(is_one_of_several));
        record.containers.insert(self.name.clone(), was);
        Ok(())
    }

    /// The folder has the binary that each container's hook runs, and the socket and the checks that
    /// tell its resident what to run. So where several containers share it, they may write only to
    /// the parts that are meant for them.
    fn mounts(&self, is_one_of_several: bool) -> Vec<Value> {
        let part =
            |name| json!({"name": NAME, "mountPath": format!("{FOLDER}/{name}"), "subPath": name});
        let read_only = |mut mount: Value| {
            mount.as_object_mut().map(|mount| mount.insert("readOnly".into(), true.into()));
            mount
        };
        let whole = json!({"name": NAME, "mountPath": FOLDER});
        match (is_one_of_several, self.writes_to_our_folder()) {
            (false, _) => vec![whole],
            (true, false) => vec![read_only(whole), part("markers"), part("dumps")],
            (true, true) => vec![whole, read_only(part(NAME))],
        }
    }

    /// Whether the app keeps a heartbeat or its progress in our folder.
    pub fn writes_to_our_folder(&self) -> bool {
        let config = self.config();
        let mut files = config.checks().filter_map(|check| check.file.as_ref());
        files.any(|file| file.path.starts_with(FOLDER))
    }

    /// The time that the probe needs beyond its own check's, and beyond the usual headroom.
    fn extra_seconds(&self, probe: Probe, original: &OriginalProbe) -> u64 {
        let for_resident =
            |it: &OriginalProbe| if it.is_for_resident() { resident::EXTRA_SECONDS } else { 0 };
        let for_other_checks = match probe {
            Probe::Startup => 0,
            // Until the latch is set, readiness begins with the startup check that has moved.
            Probe::Readiness => self.moved_startup().map_or(0, |startup| {
                startup.timeout + self.originals.startup.as_ref().map_or(0, for_resident)
            }),
            Probe::Liveness => self.hold_seconds,
        };
        for_other_checks + for_resident(original)
    }

    fn add_hooks(
        &self,
        pod: &mut Value,
        route: &Route,
        was: &mut ContainerRecord,
    ) -> Result<(), PlanError> {
        let container = pod.pointer(&self.at).unwrap_or(&Value::Null);
        let mut poststart = route.command(&["poststart"]);
        poststart.extend(hook::termination_log_flags(container));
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
