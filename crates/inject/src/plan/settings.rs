//! What to do with a workload. Flags, annotations and a KRM function's config all say it in the
//! same words. The settings that `serve` has too are declared with [`ContainerSpec`].

use gate::LatchOn;
use model::{
    DEFAULT_PORT, PerProbe, Probe,
    config::{
        self, ACTIVITY, CheckSpec,
        ConfigError::{self, Expected},
        ContainerSpec, ControllerAddress, ProgressSpec, RawSettings, Setting, Settings, Takes,
        check_url, set,
    },
    duration::Limit,
    text,
};

use super::{
    decision::{PlanError, PlanErrorKind},
    mesh::{self, Mesh},
};
use crate::view::{Labels, Metadata, Pod, Quantity};

pub const ANNOTATION_PREFIX: &str = "readylatch/";
/// The one setting that is no flag: with "false", a workload opts out.
pub(crate) const INJECT: &str = "inject";
/// Both a label, which the webhook goes by, and an annotation.
pub const OPT_IN: &str = "readylatch/inject";
/// The webhook writes these annotations, and they are no settings. The first says why it has left a pod
/// alone, the second which settings of the namespace it has left out, and the third is for the controller.
pub const SKIPPED_ANNOTATION: &str = "readylatch/skipped";
pub const IGNORED_ANNOTATION: &str = "readylatch/ignored";
pub const STAMP_ANNOTATION: &str = "readylatch/admitted";
const PATTERN: &str = "progress-pattern";

#[derive(Default)]
pub struct InjectSettings {
    pub inject: Option<bool>,
    pub image: Option<String>,
    pub port: Option<u16>,
    pub styles: PerProbe<Option<Style>>,
    pub cpu: ResourceSettings,
    pub memory: ResourceSettings,
    pub log_format: Option<String>,
    pub detail: Option<String>,
    pub controller: Option<String>,
    /// `None` is `auto`.
    pub mesh: Option<Mesh>,
    layout: Option<Layout>,
    containers: Option<Vec<String>>,
    probes: Option<Vec<Probe>>,
    /// The settings of containers, as `NAME` for all of them or `NAME.CONTAINER` for one.
    of_containers: RawSettings,
}

/// The inner `None` is the setting `none`, which leaves the amount out.
#[derive(Default)]
pub struct ResourceSettings {
    pub request: Option<Option<Quantity>>,
    pub limit: Option<Option<Quantity>>,
}

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum Layout {
    Native,
    Classic,
}

/// How the kubelet asks the sidecar.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Style {
    Http,
    Grpc,
    Exec,
}

impl Settings for InjectSettings {
    const SETTINGS: &[Setting<Self>] = &[
        Setting {
            name: "image",
            takes: Takes::One("REF"),
            help: "The sidecar's image [default: readylatch, at this version]",
            fill: |it, text| match text.is_empty() || text.contains(char::is_whitespace) {
                true => Err(Expected("an image's name")),
                false => set(&mut it.image, text.into()),
            },
        },
        Setting {
            name: "layout",
            takes: Takes::One("LAYOUT"),
            help: "native adds a restartable init container. Before Kubernetes 1.29, use classic, \
                   which adds an ordinary one [default: native]",
            fill: |it, text| {
                set(&mut it.layout, text.parse().or(Err(Expected("native or classic")))?)
            },
        },
        Setting {
            name: "port",
            takes: Takes::One("PORT"),
            help: "The sidecar's port [default: 7311]",
            fill: |it, text| match text.parse() {
                Ok(port @ 1024..) => set(&mut it.port, port),
                _ => Err(Expected("a number from 1024 to 65535; the sidecar does not run as root")),
            },
        },
        Setting {
            name: "style",
            takes: Takes::One("STYLE"),
            help: "The kind of probe that asks the sidecar: http, grpc or exec, or one for each \
                   probe, as in live=exec,ready=grpc",
            fill: |it, text| words(text).try_for_each(|word| it.set_style(word)),
        },
        Setting {
            name: "containers",
            takes: Takes::One("NAMES"),
            help: "Change only these containers, separated by commas",
            fill: |it, text| {
                set(
                    &mut it.containers,
                    words(text).map(config::parse_name).collect::<Result<_, _>>()?,
                )
            },
        },
        Setting {
            name: "probes",
            takes: Takes::One("PROBES"),
            help: "Change only these of live, ready and startup, separated by commas",
            fill: |it, text| {
                set(&mut it.probes, words(text).map(Probe::from_word).collect::<Result<_, _>>()?)
            },
        },
        Setting {
            name: "cpu-request",
            takes: Takes::One("AMOUNT"),
            help: "The sidecar's CPU request, or none [default: what keeps the pod's QoS class]",
            fill: |it, text| set(&mut it.cpu.request, cpu(text)?),
        },
        Setting {
            name: "cpu-limit",
            takes: Takes::One("AMOUNT"),
            help: "The sidecar's CPU limit, or none [default: what keeps the pod's QoS class]",
            fill: |it, text| set(&mut it.cpu.limit, cpu(text)?),
        },
        Setting {
            name: "memory-request",
            takes: Takes::One("AMOUNT"),
            help: "The sidecar's memory request, or none [default: what keeps the pod's QoS class]",
            fill: |it, text| set(&mut it.memory.request, memory(text)?),
        },
        Setting {
            name: "memory-limit",
            takes: Takes::One("AMOUNT"),
            help: "The sidecar's memory limit, or none [default: what keeps the pod's QoS class]",
            fill: |it, text| set(&mut it.memory.limit, memory(text)?),
        },
        Setting {
            name: "log-format",
            takes: Takes::One("FORMAT"),
            help: "The form of the sidecar's log: text or json [default: text]",
            fill: |it, text| match text {
                "text" | "json" => set(&mut it.log_format, text.into()),
                _ => Err(Expected("text or json")),
            },
        },
        Setting {
            name: "detail",
            takes: Takes::One("DETAIL"),
            help: "Which of the app's own text callers from the network are shown: with auto, what \
                   they could have asked the app for; with full, all; with cause, none [default: auto]",
            fill: |it, text| match text {
                "auto" | "full" | "cause" => set(&mut it.detail, text.into()),
                _ => Err(Expected("auto, full or cause")),
            },
        },
        Setting {
            name: "controller",
            takes: Takes::One("ADDR"),
            help: "The controller that --hold-when peers asks, as HOST or HOST:PORT [default: \
                   readylatch-controller.readylatch.svc; the webhook writes its cluster IP]",
            fill: |it, text| {
                set(&mut it.controller, text.parse::<ControllerAddress>()?.0.authority().into())
            },
        },
        Setting {
            name: "mesh",
            takes: Takes::One("MESH"),
            help: "The pod's service mesh: istio, ambient, linkerd, consul or none. auto goes by the \
                   labels and annotations of the pod and of its Namespace in the input \
                   [default: auto]",
            fill: |it, text| match text {
                "auto" => Ok(()),
                _ => set(
                    &mut it.mesh,
                    text.parse()
                        .or(Err(Expected("auto, istio, ambient, linkerd, consul or none")))?,
                ),
            },
        },
    ];
}

fn cpu(text: &str) -> Result<Option<Quantity>, ConfigError> {
    amount(text, 1).ok_or(Expected("an amount of CPU, such as 50m, or none"))
}

/// Anything under a megabyte is refused, because `32m` is 0.032 bytes, and a typo for `32Mi`.
fn memory(text: &str) -> Result<Option<Quantity>, ConfigError> {
    amount(text, 1_000_000_000).ok_or(Expected("an amount of memory, such as 64Mi, or none"))
}

fn amount(text: &str, least_thousandths: u128) -> Option<Option<Quantity>> {
    let quantity =
        Quantity::read(&text.trim().into()).filter(|it| it.thousandths >= least_thousandths);
    (quantity.is_some() || text.trim() == "none").then_some(quantity)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim)
}

/// The entries that have the prefix, by the rest of their names. They have not been checked.
pub fn with_prefix(entries: &Labels, prefix: &str) -> RawSettings {
    let is_setting =
        |key: &str| ![SKIPPED_ANNOTATION, IGNORED_ANNOTATION, STAMP_ANNOTATION].contains(&key);
    let settings =
        entries.0.iter().filter(|(key, _)| is_setting(key)).filter_map(|(key, value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            Some((key.strip_prefix(prefix)?.to_owned(), text))
        });
    settings.collect()
}

/// A Namespace opts in by a label, so people give it settings as labels too. Those count, below its
/// annotations. Any other label of ours may be someone's own, and is no error.
pub(crate) fn of_namespace(Metadata { labels, annotations, .. }: &Metadata) -> RawSettings {
    let mut by_label = with_prefix(labels, ANNOTATION_PREFIX);
    // The webhook guards only the annotation that chooses an image.
    by_label.retain(|key, _| names().any(|it| it != "image" && key.split('.').next() == Some(it)));
    overlay(by_label, &with_prefix(annotations, ANNOTATION_PREFIX))
}

/// Of every setting but [`INJECT`].
fn names() -> impl Iterator<Item = &'static str> {
    (InjectSettings::SETTINGS.iter().map(|setting| setting.name))
        .chain(ContainerSpec::SETTINGS.iter().map(|setting| setting.name))
        .chain(ContainerSettings::SETTINGS.iter().map(|setting| setting.name))
}

pub(crate) fn is_of_a_container(name: &str) -> bool {
    ContainerSpec::SETTINGS.iter().any(|it| it.name == name)
        || ContainerSettings::SETTINGS.iter().any(|it| it.name == name)
}

/// For a container with only a liveness probe that nobody has asked for.
pub fn how_to_ask(container: &str) -> String {
    format!(
        "{container} has only a liveness probe, and keeps it; to give it the latch and a readiness probe, \
         see that `containers` does not leave it out, and add the annotation {ANNOTATION_PREFIX}latch-on.{container}: live"
    )
}

/// The settings of `lower`, overridden by those of `upper`.
pub(crate) fn overlay(mut lower: RawSettings, upper: &RawSettings) -> RawSettings {
    // `progress-pattern` has no value that turns it off, and `activity` has no text to search. So a level
    // that chooses `activity` also drops the pattern that it would inherit.
    if upper.get("progress").is_some_and(|progress| progress.trim() == ACTIVITY) {
        lower.remove(PATTERN);
    }
    lower.extend(upper.clone());
    lower
}

/// Whether a probe would depend on the resident with this setting.
pub(crate) fn needs_resident(key: &str, text: &str) -> bool {
    match key.split('.').next() {
        Some("exec-probes") => text.trim() == "resident",
        Some("ready" | "live" | "startup") => check(text).is_ok_and(|it| it.exec.is_some()),
        _ => false,
    }
}

impl InjectSettings {
    pub fn read(written: &RawSettings) -> Result<Self, ConfigError> {
        let mut settings = Self::default();
        for (key, text) in written {
            settings.set(key, text).map_err(|error| error.under(&text::one_line(key, 100)))?;
        }
        for (key, given) in [("cpu-request", &settings.cpu), ("memory-request", &settings.memory)] {
            if let (Some(Some(request)), Some(Some(limit))) = (&given.request, &given.limit)
                && request > limit
            {
                return Err(Expected("an amount that is no more than the limit").under(key));
            }
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, text: &str) -> Result<(), ConfigError> {
        let name = key.split_once('.').map_or(key, |(name, _container)| name);
        if let Some(setting) = ContainerSpec::SETTINGS.iter().find(|setting| setting.name == name) {
            let mut trial = ContainerSpec::default();
            (setting.fill)(&mut trial, text)?;
            self.of_containers.insert(key.into(), text.into());
            return trial
                .progress
                .as_ref()
                .and_then(|it| it.value.check())
                .map_or(Ok(()), stays_in_pod);
        }
        if let Some(setting) = ContainerSettings::SETTINGS.iter().find(|it| it.name == name) {
            self.of_containers.insert(key.into(), text.into());
            return (setting.fill)(&mut ContainerSettings::default(), text);
        }
        match Self::SETTINGS.iter().find(|setting| setting.name == name) {
            Some(setting) if name == key => (setting.fill)(self, text),
            None if key == INJECT => {
                set(&mut self.inject, text.parse().or(Err(Expected("\"true\" or \"false\"")))?)
            }
            None if name != INJECT => {
                let names = Vec::from_iter(names().chain([INJECT]));
                Err(ConfigError::UnknownSetting(text::suggestion(name, &names, "the nearest is")))
            }
            _ => Err(ConfigError::NotPerContainer),
        }
    }

    fn set_style(&mut self, word: &str) -> Result<(), ConfigError> {
        let (probes, name) = match word.split_once('=') {
            Some((probe, name)) => (vec![Probe::from_word(probe)?], name),
            None => (Probe::ALL.to_vec(), word),
        };
        let forms = "http, grpc or exec, or one for each probe, as in live=exec,ready=grpc";
        let style = name.parse().or(Err(Expected(forms)))?;
        probes.into_iter().for_each(|probe| self.styles[probe] = Some(style));
        Ok(())
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }

    pub fn is_classic(&self) -> bool {
        self.layout == Some(Layout::Classic)
    }

    pub fn chooses_container(&self, name: &str) -> bool {
        let is_chosen = |chosen: &Vec<String>| chosen.iter().any(|chosen| chosen == name);
        !mesh::is_proxy(name) && self.containers.as_ref().is_none_or(is_chosen)
    }

    pub fn chooses_probe(&self, probe: Probe) -> bool {
        self.probes.as_ref().is_none_or(|chosen| chosen.contains(&probe))
    }

    /// Whether the user has listed this probe in `probes`, and so wants it changed in any case.
    pub fn insists_on(&self, probe: Probe) -> bool {
        self.probes.is_some() && self.chooses_probe(probe)
    }

    /// The containers that the setting `containers` names.
    pub fn named_containers(&self) -> &[String] {
        self.containers.as_deref().unwrap_or_default()
    }

    /// Whether `containers` or any other setting has this container's name in it.
    pub fn names(&self, container: &str) -> bool {
        let chosen = self.named_containers().iter().map(String::as_str);
        self.containers_in_keys().chain(chosen).any(|it| it == container)
    }

    /// The `db` of `enforce-after.db`, for each such setting.
    fn containers_in_keys(&self) -> impl Iterator<Item = &str> {
        self.of_containers.keys().filter_map(|key| Some(key.split_once('.')?.1))
    }

    /// The text of a setting that was given for this container alone.
    pub fn own(&self, container: &str, name: &str) -> Option<&String> {
        self.of_containers.get(&format!("{name}.{container}"))
    }

    fn text_for(&self, container: &str, name: &str) -> Option<&String> {
        self.own(container, name).or(self.of_containers.get(name))
    }

    /// Whether a container may get a probe that it does not have.
    pub fn adds_probes(&self) -> bool {
        self.of_containers.iter().any(|(key, text)| {
            let name = key.split('.').next();
            text.trim() != "none" && Probe::ALL.iter().any(|probe| Some(probe.word()) == name)
        })
    }

    pub fn of_container(&self, container: &str) -> Result<ContainerSettings, ConfigError> {
        let mut settings = ContainerSettings::default();
        settings.fill(|name| self.text_for(container, name)).map(|()| settings)
    }

    /// A container's part of the sidecar's config, as far as the settings give it.
    pub fn container_spec(&self, container: &str) -> Result<ContainerSpec, ConfigError> {
        let (mut spec, mut own) = (ContainerSpec::default(), ContainerSpec::default());
        spec.fill(|name| self.text_for(container, name))?;
        own.fill(|name| self.own(container, name))?;
        // Where no container shows its progress, a stall timeout is a mistake, and stays to be refused.
        if spec.progress.is_some()
            || self.of_containers.keys().any(|key| key.starts_with("progress."))
        {
            spec.drop_inherited_use_of_progress(&own);
        }
        if self.has_unused_pattern(container, &spec) {
            return Err(ConfigError::NoTextToMatch);
        }
        // What is off by default need not be written.
        if spec.stall_timeout == Some(Limit::Never) {
            (spec.progress, spec.stall_timeout) = (None, None);
        }
        spec.startup_deadline.take_if(|deadline| *deadline == Limit::Never);
        spec.depends_on.take_if(|checks| checks.is_empty());
        spec.hold_when.take_if(|conditions| conditions.0.is_empty());
        spec.observe.take_if(|observes| !*observes);
        spec.latch_on.take_if(|latch_on| *latch_on == LatchOn::Ready);
        Ok(spec)
    }

    /// A pattern for all containers is meant for those whose progress is a check or a file.
    fn has_unused_pattern(&self, container: &str, spec: &ContainerSpec) -> bool {
        let gives_text =
            |spec: &ProgressSpec| spec.check().is_some_and(|it| it.tcp_socket.is_none());
        let has_text = spec.progress.as_ref().is_some_and(|it| gives_text(&it.value));
        let any_has_text = self.of_containers.iter().any(|(key, text)| {
            key.split('.').next() == Some("progress")
                && text.parse().is_ok_and(|it| gives_text(&it))
        });
        let is_inherited = self.of_containers.contains_key(PATTERN);
        !has_text && (self.own(container, PATTERN).is_some() || (is_inherited && !any_has_text))
    }

    /// A setting for one container has to name one of the pod's. `containers` may be a flag for many
    /// workloads, so its names have to exist only if `must_exist` says so.
    pub fn check_names(&self, pod: &Pod, must_exist: bool) -> Result<(), PlanError> {
        let is_missing = |name: &&str| must_exist && pod.container(name).is_none();
        let chosen = self.named_containers().iter().map(String::as_str);
        let named = self.containers_in_keys();
        let is_app =
            |name: &str| pod.spec.containers.iter().any(|container| container.name == name);
        match named.filter(|name| !is_app(name)).chain(chosen.filter(is_missing)).next() {
            Some(name) => {
                Err(PlanErrorKind::UnknownContainer(name.into())
                    .located_at("/metadata/annotations"))
            }
            None => Ok(()),
        }
    }
}

/// The settings of a container that only inject has, because they change the container itself.
///
/// The setting `none` undoes one that was given for all containers, or to an earlier inject.
#[derive(Default)]
pub struct ContainerSettings {
    pub checks: PerProbe<Option<CheckSpec>>,
    pub on_kill: Option<Vec<String>>,
    is_resident: Option<bool>,
}

impl Settings for ContainerSettings {
    const SETTINGS: &[Setting<Self>] = &[
        Setting {
            name: "ready",
            takes: Takes::One("CHECK"),
            help: "Make this the readiness check, and add the probe if there is none. A worker \
                   with no port can have a heartbeat, such as file:///readylatch/beat?max-age=30s",
            fill: |it, text| set_unless_none(&mut it.checks.readiness, text, check),
        },
        Setting {
            name: "live",
            takes: Takes::One("CHECK"),
            help: "The same for liveness",
            fill: |it, text| set_unless_none(&mut it.checks.liveness, text, check),
        },
        Setting {
            name: "startup",
            takes: Takes::One("CHECK"),
            help: "The same for startup",
            fill: |it, text| set_unless_none(&mut it.checks.startup, text, check),
        },
        Setting {
            name: "on-kill",
            takes: Takes::One("JSON"),
            help: "Run this in the app's container before liveness restarts it, such as \
                   '[\"jcmd\", \"1\", \"Thread.print\"]'. `readylatch dump` prints its output",
            fill: |it, text| set_unless_none(&mut it.on_kill, text, config::parse_command),
        },
        Setting {
            name: "exec-probes",
            takes: Takes::One("HOW"),
            help: "With wrap, an exec probe stays one. With resident, it becomes an http or grpc \
                   probe, and an idle process of ours in the app's container runs its command, \
                   which costs the node far less [default: wrap]",
            fill: |it, text| match text.trim() {
                "wrap" => set(&mut it.is_resident, false),
                "resident" => set(&mut it.is_resident, true),
                _ => Err(Expected("wrap or resident")),
            },
        },
    ];
}

impl ContainerSettings {
    pub fn has_a_check(&self) -> bool {
        Probe::ALL.into_iter().any(|probe| self.checks[probe].is_some())
    }

    pub fn is_resident(&self) -> bool {
        self.is_resident == Some(true)
    }
}

fn set_unless_none<T>(
    field: &mut Option<T>,
    text: &str,
    parse: fn(&str) -> Result<T, ConfigError>,
) -> Result<(), ConfigError> {
    if text.trim() == "none" { Ok(()) } else { set(field, parse(text)?) }
}

fn check(text: &str) -> Result<CheckSpec, ConfigError> {
    let check = check_url::parse(text)?;
    stays_in_pod(&check).map(|()| check)
}

/// The sidecar must not become a way round Pod Security's ban on probing other hosts.
fn stays_in_pod(check: &CheckSpec) -> Result<(), ConfigError> {
    let hosts = [
        check.http_get.as_ref().map(|get| &get.host),
        check.tcp_socket.as_ref().map(|tcp| &tcp.host),
        check.grpc.as_ref().map(|grpc| &grpc.host),
    ];
    let is_local = |host: &String| matches!(host.as_str(), "127.0.0.1" | "::1" | "localhost");
    let has_login = check.http_get.as_ref().is_some_and(|get| get.http_headers.is_some());
    let forms = "a file, a command, or a URL with no host or login, such as http://:PORT/PATH, to ask the pod's own address";
    (hosts.into_iter().flatten().flatten().all(is_local) && !has_login)
        .then_some(())
        .ok_or(Expected(forms))
}
