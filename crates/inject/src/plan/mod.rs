//! Decides what to do with one pod template: a template in, the changed template out. It does no
//! I/O, and knows nothing of the text that the template was read from.
//!
//! To *redirect* a probe is to point it at the sidecar and move its handler into the sidecar's config.
//! Begin at [`Planner::steps`], which calls the other files in order. Pods are read through the
//! typed `view`s, and changed as untyped `json`.

mod annotations;
pub(crate) mod cluster;
mod container;
pub(crate) mod decision;
mod eject;
pub(crate) mod json;
pub(crate) mod mesh;
pub(crate) mod original;
pub(crate) mod probe;
pub(crate) mod repair;
pub(super) mod resources;
pub(crate) mod settings;
mod sidecar;
mod startup;
#[cfg(test)]
mod tests;
mod warnings;

use model::config::RawSettings;
use serde_json::Value;

pub(crate) use self::eject::eject;
use self::{
    cluster::Context,
    container::{Chooser, GatedContainer},
    decision::{Decision, Notes, PlanError, PlanErrorKind},
    json::value_at,
    mesh::Mesh,
    original::Original,
    probe::Route,
    settings::{ANNOTATION_PREFIX, INJECT, InjectSettings, OPT_IN, overlay},
    sidecar::Sidecar,
};
use crate::view::{self, Container, NAME, Pod};

/// There are fewer names of settings than this, and each that is tried costs a whole plan of the pod.
const MAX_SUSPECTS: usize = 48;

/// The workload's `annotations` override its Namespace's. Those override the flags, and the flags
/// override those of an earlier inject.
pub(crate) fn inject(
    template: &Value,
    flags: &RawSettings,
    annotations: &RawSettings,
    context: Context,
) -> Result<Decision, PlanError> {
    // An injected pod is first taken back to its original, so that doing it twice changes nothing.
    let given: Pod = view::of(template);
    let existing = given.container(NAME);
    let (original, earlier) = match existing.map(Original::read).transpose()? {
        None => (template.clone(), Original::default()),
        Some(Some(record)) => (eject::undo(template, &record)?, record),
        Some(None) => {
            return Ok(Decision::NotWanted(
                "it has a readylatch container that inject did not write".into(),
            ));
        }
    };
    let flags = overlay(earlier.flags.clone(), flags);
    let of_namespace = context.cluster.settings_of(context.namespace);
    let of_namespace = of_namespace.unwrap_or_else(|| earlier.namespace_settings.clone());
    let mut planner = Planner {
        template,
        given: &given,
        existing,
        original: &original,
        pod: view::of(&original),
        earlier,
        flags,
        of_namespace,
        annotations,
        context,
    };
    let steps = match planner.steps() {
        Err(Stop::Error(_)) if context.is_admission => planner.without_bad_settings(),
        other => other,
    };
    let ejected = |why| Decision::change(original, format!("ejected, because {why}"));
    match steps {
        Ok(change) => Ok(change),
        Err(Stop::Error(error)) => Err(error),
        // An earlier inject's work must not stay in force once the settings have taken it back.
        Err(Stop::OptedOut) if existing.is_some() => Ok(ejected(OPTS_OUT)),
        Err(Stop::NotWanted(why)) if existing.is_some() => Ok(ejected(why)),
        Err(Stop::OptedOut) => Ok(Decision::OptedOut),
        Err(Stop::NotWanted(why)) => Ok(Decision::NotWanted(why.into())),
        Err(Stop::NotAsked(why)) => Ok(Decision::NotAsked(why)),
        Err(Stop::Blocked(why)) if existing.is_some() => Ok(Decision::NotWanted(why)),
        Err(Stop::Blocked(why) | Stop::NothingToRedirect(why)) => Ok(Decision::Skipped(why)),
    }
}

struct Planner<'a> {
    /// The template as it was given, and the view of it.
    template: &'a Value,
    given: &'a Pod,
    /// The sidecar that an earlier inject put in it, and that inject's record.
    existing: Option<&'a Container>,
    earlier: Original,
    /// The template without that sidecar, and the view of it.
    original: &'a Value,
    pod: Pod,
    flags: RawSettings,
    of_namespace: RawSettings,
    annotations: &'a RawSettings,
    context: Context<'a>,
}

pub(crate) const OPTS_OUT: &str = "it opts out";

/// Why the steps have ended early.
enum Stop {
    OptedOut,
    NotWanted(&'static str),
    NotAsked(String),
    /// The sidecar can't be added. One that is there already stays as it is.
    Blocked(String),
    NothingToRedirect(String),
    Error(PlanError),
}

impl From<PlanError> for Stop {
    fn from(error: PlanError) -> Self {
        Self::Error(error)
    }
}

impl Planner<'_> {
    fn steps(&self) -> Result<Decision, Stop> {
        let (Self { pod, earlier, context, .. }, mut notes) = (self, Notes::default());

        // Decide whether the pod gets the sidecar, and for which of its containers.
        let settings = &self.read_settings(&mut notes)?;
        self.check_eligibility(settings)?;
        let mut record = self.new_original(settings);
        let mesh = record.mesh.unwrap_or(Mesh::None);
        let with_added_probes = &eject::undo_but_for_added_probes(self.template, earlier)?;
        let chooser = Chooser {
            template: self.original,
            pod,
            settings,
            load_balancer: record.load_balancer,
            earlier,
            with_added_probes,
            of_pod: match context.is_admission {
                true => self.annotations.clone(),
                false => overlay(self.flags.clone(), self.annotations),
            },
            is_asked_for: !context.is_admission || pod.metadata.opts_in(),
        };
        let mut gated = self.choose_containers(&chooser, &mut notes)?;

        // Work out the sidecar, and what it will mean for the things around the pod.
        let image = &sidecar::choose_image(settings.image.as_deref(), self.existing, earlier)?;
        let tuned = self.tuned_sidecar();
        let kept_resources = tuned.and_then(|sidecar| sidecar.get("resources"));
        let resources = resources::for_sidecar(pod, kept_resources, settings, *context, &mut notes);
        notes.warnings.extend(warnings::about_the_cluster(
            pod,
            &gated,
            record.port,
            mesh,
            *context,
        ));
        if mesh == Mesh::Linkerd && has_grpc(&gated) {
            gated.iter_mut().for_each(GatedContainer::avoid_grpc);
            notes.warnings.push(warnings::NO_GRPC_IN_LINKERD.into());
        }

        // Change the template.
        let (mut template, state_dir) = (self.original.clone(), container::state_dir(&gated));
        for it in &gated {
            let name = &it.container.name;
            let route = Route {
                port: record.port,
                container: (gated.len() > 1).then_some(name),
                state_dir,
            };
            record.containers.insert(name.clone(), it.rewire(&mut template, pod, &route)?);
        }
        let mesh_rewrites_probes = annotations::add(&mut template, settings, mesh, &mut record)?;
        if mesh == Mesh::Istio && mesh_rewrites_probes && has_grpc(&gated) {
            notes.warnings.push(warnings::NO_REASON_IN_ISTIO.into());
        }
        let sidecar =
            Sidecar { pod, gated: &gated, settings, image, resources, mesh, state_dir, tuned };
        sidecar::add(&mut template, &sidecar, record)?;

        notes.summary.splice(..0, gated.iter().map(GatedContainer::summary));
        Ok(Decision::Change { template, notes })
    }

    /// One mistake on a Namespace must cost its pods neither their sidecars nor the other settings. So we
    /// leave out those that are wrong by themselves. If that is not enough, we add the rest one by one.
    fn without_bad_settings(&mut self) -> Result<Decision, Stop> {
        let (mut sound, mut ignored) = (std::mem::take(&mut self.of_namespace), RawSettings::new());
        sound.retain(|key, text| {
            let error = InjectSettings::read(&[(key.clone(), text.clone())].into()).err();
            ignored.extend(error.map(|it| (key.clone(), format!("{ANNOTATION_PREFIX}{it}"))));
            !ignored.contains_key(key) && self.inherits(key)
        });
        if self.adopt(sound.clone()).is_err() {
            // A source of progress is of no use without its timeout, and a hold may need both.
            let mut timeouts = sound.clone();
            timeouts.retain(|key, _| key.starts_with("stall-timeout"));
            for (key, text) in
                [&sound, &sound].into_iter().flat_map(|it| it.iter().take(MAX_SUSPECTS))
            {
                let alone = RawSettings::from([(key.clone(), text.clone())]);
                let paired = overlay(timeouts.clone(), &alone);
                match self.adopt(alone).or_else(|error| self.adopt(paired).or(Err(error))) {
                    Ok(()) => ignored.remove(key),
                    Err(why) => {
                        ignored.insert(key.clone(), format!("{ANNOTATION_PREFIX}{key}: {why}"))
                    }
                };
            }
        }
        let mut decision = self.steps()?;
        if let Decision::Change { notes, .. } = &mut decision {
            notes.ignored = ignored.into_values().collect();
        }
        Ok(decision)
    }

    /// Adds these to the namespace's settings, unless the pod could then not be planned.
    fn adopt(&mut self, settings: RawSettings) -> Result<(), PlanErrorKind> {
        let before = self.of_namespace.clone();
        self.of_namespace.extend(settings);
        let Err(Stop::Error(error)) = self.steps() else { return Ok(()) };
        self.of_namespace = before;
        Err(error.kind)
    }

    fn read_settings(&self, notes: &mut Notes) -> Result<InjectSettings, PlanError> {
        InjectSettings::read(&self.of_namespace)
            .map_err(|error| PlanErrorKind::NamespaceSetting(error).located_at(""))?;
        let mut of_namespace = self.of_namespace.clone();
        of_namespace.retain(|key, _| self.inherits(key));
        // A sandboxed runtime, such as gVisor or Kata, may not share the control socket between
        // containers. No resident could join then, and the pod would never be ready. So a pod that
        // names a runtime gets a resident only by its own annotation.
        let mut flags = overlay(self.flags.clone(), &of_namespace);
        let is_asked_for =
            self.annotations.get("exec-probes").is_some_and(|how| how.trim() == "resident");
        if !self.pod.spec.runtime_class_name.is_empty() && !is_asked_for {
            let dropped = flags.extract_if(.., |key, text| settings::needs_resident(key, text));
            notes.summary.extend(dropped.map(|(key, _)| {
                format!("it has a runtimeClassName, so the setting `{key}` applies only with the annotation readylatch/exec-probes: resident")
            }));
        }
        InjectSettings::read(&overlay(flags, self.annotations))
            .map_err(|error| PlanErrorKind::Setting("", error).located_at("/metadata/annotations"))
    }

    /// Whether a setting of the whole namespace is meant for this pod.
    fn inherits(&self, key: &str) -> bool {
        match key.split_once('.') {
            Some((_, container)) => self.pod.container(container).is_some(),
            // On the host's network each pod needs a port of its own.
            None if key == "port" => !self.pod.spec.host_network,
            None if key == INJECT => self.pod.metadata.labels.get(OPT_IN) != Some("true"),
            None => true,
        }
    }

    fn check_eligibility(&self, settings: &InjectSettings) -> Result<(), Stop> {
        let (pod, earlier) = (&self.pod, &self.earlier);
        if settings.inject == Some(false) {
            return Err(Stop::OptedOut);
        }
        if self.existing.is_some_and(|sidecar| earlier.is_edited_by_hand(sidecar)) {
            let why = "its sidecar's args or config were edited, and inject would undo that; \
                       to change them, eject, edit the original and inject again";
            return Err(Stop::Blocked(why.into()));
        }
        if value_at(self.original, "/spec/containers").as_array().map(Vec::len)
            != Some(pod.spec.containers.len())
        {
            return Err(PlanError::wrong_type("/spec", "containers", "a list of maps").into());
        }
        if !pod.containers().any(Container::is_probed) && !settings.adds_probes() {
            return Err(Stop::NotWanted("it has no probes"));
        }
        if mesh::is_injected_by_istio(self.given) {
            let why = "Istio has already injected it, and would capture our port; inject before Istio does";
            return Err(Stop::Blocked(why.into()));
        }
        // A misspelt name must not take the sidecar away from a container that has it.
        let mut had_a_gate =
            pod.spec.containers.iter().filter(|it| earlier.containers.contains_key(&it.name));
        let drops_a_gate = had_a_gate.any(|it| !settings.chooses_container(&it.name));
        Ok(settings
            .check_names(pod, drops_a_gate || self.annotations.contains_key("containers"))?)
    }

    /// A later inject may lack the Namespace or the Ingress in its input, so the record keeps them.
    fn new_original(&self, settings: &InjectSettings) -> Original {
        let mut record = Original::new(settings.port(), self.flags.clone());
        record.namespace_settings = self.of_namespace.clone();
        // The image is kept on the container itself, where other tools change it.
        record.flags.remove("image");
        record.namespace_settings.remove("image");
        let detected = mesh::detect(&self.pod, &self.context.namespaces());
        record.mesh =
            settings.mesh.or(detected).or(self.earlier.mesh).filter(|mesh| *mesh != Mesh::None);
        record.load_balancer =
            self.context.load_balancer(&self.pod).max(self.earlier.load_balancer);
        record
    }

    /// There is at least one.
    fn choose_containers<'c>(
        &self,
        chooser: &Chooser<'c>,
        notes: &mut Notes,
    ) -> Result<Vec<GatedContainer<'c>>, Stop> {
        let mut not_redirected = Vec::new();
        let gated = chooser.choose(&mut not_redirected, &mut notes.not_asked)?;
        if gated.is_empty() && not_redirected.is_empty() && !notes.not_asked.is_empty() {
            return Err(Stop::NotAsked(notes.not_asked.join("; ")));
        } else if gated.is_empty() && not_redirected.is_empty() {
            return Err(Stop::NotWanted("none of its probes was chosen"));
        } else if gated.is_empty() {
            return Err(Stop::NothingToRedirect(not_redirected.join("; ")));
        }
        notes.summary.splice(..0, not_redirected);
        warnings::obstacle(&self.pod, chooser.settings, &gated, self.context)
            .map_or(Ok(gated), |why| Err(Stop::Blocked(why)))
    }

    /// The container that an earlier inject left, as it is now.
    fn tuned_sidecar(&self) -> Option<&Value> {
        let lists = ["/spec/initContainers", "/spec/containers"].into_iter();
        let mut all = lists.flat_map(|list| json::items(value_at(self.template, list)));
        all.nth(self.given.containers().position(|it| it.name == NAME)?)
    }
}

fn has_grpc(gated: &[GatedContainer]) -> bool {
    gated.iter().flat_map(GatedContainer::grpc_probes).next().is_some()
}
