//! One of the app's containers: which of its probes we front, and its postStart hook.

use serde_json::{Value, json};

use super::{
    FOLDER, Get, NAME, PlanError,
    image::Image,
    json::{Object, items, object_at, open_list, open_map},
    probe::{self, Handler, OriginalProbe, Route, THRESHOLD, Timing},
    record::{ContainerRecord, Record},
    settings::{Policy, Settings, Style},
    startup::{self, Fronted, Placement, Startup},
};
use crate::api::{
    duration::exact,
    probe::{PerProbe, Probe},
};

/// How the hook learns the pod's address, for an httpGet hook of the app's own.
pub const APP_HOST_VARIABLE: &str = "READYLATCH_APP_HOST";

pub struct GatedContainer {
    pub name: String,
    /// A JSON pointer to the container.
    pub at: String,
    originals: PerProbe<Option<OriginalProbe>>,
    /// For the probes that will point at us.
    styles: PerProbe<Option<Style>>,
    startup: Option<Startup>,
    was_given_a_limit: bool,
    pub policy: Policy,
}

/// `notes` gets a line for each probe that can't be fronted.
pub fn choose(
    pod: &Value,
    settings: &Settings,
    image: &Image,
    notes: &mut Vec<String>,
) -> Result<Vec<GatedContainer>, PlanError> {
    for sidecar in items(pod.at("spec").at("initContainers")) {
        let name = sidecar.at("name").as_str().unwrap_or_default();
        if settings.chooses_container(name)
            && Probe::ALL.iter().any(|probe| sidecar.at(probe::field(*probe)).is_object())
        {
            notes.push(format!(
                "init container {name} starts before us, so it keeps its own probes"
            ));
        }
    }
    let mut gated = Vec::new();
    for (index, container) in items(pod.at("spec").at("containers")).enumerate() {
        let at = format!("/spec/containers/{index}");
        let name = container
            .at("name")
            .as_str()
            .ok_or_else(|| PlanError::new(&at, "a container needs a name"))?;
        if gated.iter().any(|earlier: &GatedContainer| earlier.name == name) {
            return Err(PlanError::new(at, format!("two containers are named `{name}`")));
        }
        if settings.chooses_container(name) {
            gated.extend(GatedContainer::read(container, name, at, settings, image, notes)?);
        }
    }
    // One app's progress says nothing about another's, which would be killed for standing still.
    let inheritors = gated.iter().filter(|gated| settings.inherits_progress(&gated.name));
    if inheritors.count() > 1 {
        let advice = "say whose progress it is, with the annotations readylatch/progress.NAME and readylatch/stall-timeout.NAME";
        return Err(PlanError::new(
            "/spec/containers",
            format!("several containers have probes; {advice}"),
        ));
    }
    Ok(gated)
}

impl GatedContainer {
    fn read(
        container: &Value,
        name: &str,
        at: String,
        settings: &Settings,
        image: &Image,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, PlanError> {
        let (mut originals, mut styles) =
            (PerProbe::<Option<OriginalProbe>>::default(), PerProbe::default());
        for probe in Probe::ALL {
            originals[probe] = OriginalProbe::read(container, probe, &at)?;
            match originals[probe].as_ref().filter(|_| settings.chooses_probe(probe)) {
                Some(OriginalProbe { handler: Handler::OtherHost, .. }) => {
                    notes.push(format!("{name}'s {} has a host, so it stays", probe::field(probe)))
                }
                Some(original) => styles[probe] = Some(original.style(settings.styles[probe])),
                None => {}
            }
        }
        if styles == PerProbe::default() {
            return Ok(None);
        }
        let mut policy = settings.policy(name);
        let was_given_a_limit = policy.has_limit();
        let fronted = Fronted {
            probes: PerProbe::from_fn(|probe| styles[probe].is_some()),
            knows_startup_timing: !image.is_release_0_1,
        };
        let startup = startup::plan(&originals, &fronted, &mut policy);
        Ok(Some(Self {
            name: name.into(),
            at,
            originals,
            styles,
            startup,
            was_given_a_limit,
            policy,
        }))
    }

    /// The timing of a startupProbe that has moved into the gate.
    fn moved_startup(&self) -> Option<Timing> {
        self.startup
            .filter(|startup| startup.placement == Placement::Moves)
            .map(|startup| startup.timing)
    }

    pub fn checks_port(&self, port: u16) -> bool {
        let mut originals =
            Probe::ALL.into_iter().filter_map(|probe| self.originals[probe].as_ref());
        originals.any(|original| matches!(original.handler, Handler::App { port: checked, .. } if checked == u64::from(port)))
    }

    /// Its part of the sidecar's config.
    pub fn config(&self, image: &Image) -> Object {
        let mut config = Object::new();
        for probe in Probe::ALL.into_iter().filter(|probe| self.tells_gate_of(*probe)) {
            let (key, value) = match (self.originals[probe].as_ref().map(|n| &n.handler), probe) {
                (Some(Handler::App { check, .. }), _) => (probe.into_str(), json!([check])),
                _ if self.styles[probe].is_none() => continue,
                (_, Probe::Readiness) => ("execReadiness", true.into()),
                (_, Probe::Startup) if !image.is_release_0_1 => ("execStartup", true.into()),
                _ => continue,
            };
            config.insert(key.into(), value);
        }
        if let Some(Timing { delay, period, .. }) = self.moved_startup() {
            if delay > 0 {
                config.insert("startupDelay".into(), format!("{delay}s").into());
            }
            config.insert("startupPeriod".into(), format!("{period}s").into());
        }
        let Policy { startup_deadline, stall_timeout, progress, progress_pattern, .. } =
            self.policy.clone();
        let mut progress = progress;
        if let (Some(Value::Object(progress)), Some(pattern)) = (&mut progress, progress_pattern) {
            progress.insert("pattern".into(), pattern.into());
        }
        let limits = [
            ("startupDeadline", startup_deadline.map(|limit| exact(limit).into())),
            ("progress", progress),
            ("stallTimeout", stall_timeout.map(|limit| exact(limit).into())),
        ];
        config.extend(limits.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        config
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

    pub fn enforce_after(&self) -> Option<String> {
        self.policy.enforce_after.map(|limit| limit.0.map_or("never".into(), exact))
    }

    pub fn summary(&self) -> String {
        let fronted = Probe::ALL
            .into_iter()
            .filter(|probe| !(*probe == Probe::Startup && self.moved_startup().is_some()));
        let mut facts: Vec<_> = fronted
            .filter_map(|probe| Some(format!("{probe} by {}", self.styles[probe]?)))
            .collect();
        facts.extend(self.enforce_after().map(|limit| format!("--enforce-after {limit}")));
        facts.extend(
            self.policy
                .startup_deadline
                .map(|limit| format!("--startup-deadline {}", exact(limit))),
        );
        facts.extend(
            self.policy.stall_timeout.map(|limit| format!("--stall-timeout {}", exact(limit))),
        );
        if self.was_given_a_limit && self.styles.liveness.is_none() && self.styles.startup.is_none()
        {
            facts.push("but no limit can act, since no liveness probe asks the gate".into());
        }
        if self.misses_deadline_unasked() {
            facts.push(
                "but the deadline ends before the first probe comes, so liveness will fail once"
                    .into(),
            );
        }
        facts.extend(self.startup.map(|startup| startup.describe(&self.policy)));
        format!("{} ({})", self.name, facts.join(", "))
    }

    /// The gate checks the app only when a probe comes, so until then it can't see it ready.
    fn misses_deadline_unasked(&self) -> bool {
        let fronted = Probe::ALL.into_iter().filter(|probe| match probe {
            Probe::Startup if self.moved_startup().is_some() => false,
            _ => self.styles[*probe].is_some(),
        });
        let first =
            fronted.filter_map(|probe| Some(self.originals[probe].as_ref()?.timing.delay)).min();
        self.policy.startup_deadline.is_some_and(|limit| Some(limit.as_secs()) <= first)
    }

    pub fn rewire(
        &self,
        pod: &mut Value,
        settings: &Settings,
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
            let field = probe::field(probe);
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
        self.add_hook(pod, &route, &mut was)?;
        let mounts =
            open_list(object_at(pod, &self.at)?, &self.at, "volumeMounts", &mut was.blanks)?;
        mounts.push(json!({"name": NAME, "mountPath": FOLDER}));
        record.containers.insert(self.name.clone(), was);
        Ok(())
    }

    /// A container has one postStart hook, so ours runs the app's.
    fn add_hook(
        &self,
        pod: &mut Value,
        route: &Route,
        was: &mut ContainerRecord,
    ) -> Result<(), PlanError> {
        let original = pod.pointer(&self.at).unwrap_or(&Value::Null);
        let (theirs, at) =
            (original.at("lifecycle").at("postStart"), format!("{}/lifecycle/postStart", self.at));
        let mut command = route.command(&["poststart"]);
        let mut hook = json!({"exec": {}});
        let mut needs_pod_address = false;
        // Unlike a probe's command, a hook's has no `$(NAME)` expanded.
        if let Some(own) = theirs.at("exec").at("command").as_array() {
            command.push("--".into());
            command.extend(own.iter().cloned());
            hook = theirs.clone();
        } else if theirs.at("httpGet").is_object() {
            let get = probe::resolved(theirs.at("httpGet"), original, &format!("{at}/httpGet"))?;
            command.extend(["--then".into(), json!({"httpGet": get}).to_string().into()]);
            needs_pod_address = !probe::has_host(theirs.at("httpGet"));
        } else if let Some(seconds) = theirs.at("sleep").at("seconds").as_u64() {
            command.extend([
                "--then".into(),
                json!({"sleep": {"seconds": seconds}}).to_string().into(),
            ]);
        } else if !theirs.is_null() {
            return Err(PlanError::new(
                at,
                "the kubelet can only run an exec, httpGet or sleep hook; mend or remove this one",
            ));
        }
        was.post_start = Some(theirs.clone())
            .filter(|theirs| !theirs.is_null() && !theirs.at("exec").at("command").is_array());
        object_at(&mut hook, "/exec")?.insert("command".into(), command.into());

        let container = object_at(pod, &self.at)?;
        let lifecycle = open_map(container, &self.at, "lifecycle", &mut was.blanks)?;
        *super::json::open(lifecycle, "postStart", Value::Null, &mut was.blanks) = hook;
        if needs_pod_address {
            open_list(container, &self.at, "env", &mut was.blanks)?
                .push(super::sidecar::pod_address(APP_HOST_VARIABLE));
            was.added_app_host = true;
        }
        Ok(())
    }
}
