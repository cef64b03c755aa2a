//! What `eject` needs to give the original back. It lives in a variable of the sidecar's
//! container, because a debug copy of a pod loses its annotations.

use std::collections::BTreeMap;

use model::{PerProbe, Probe, config::RawSettings};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    cluster::LoadBalancer,
    decision::{PlanError, PlanErrorKind},
    json::{EmptyFields, Object, escape_dollars},
    mesh::Mesh,
};
use crate::view::Container;

pub(crate) const VARIABLE: &str = "READYLATCH_ORIGINAL";
pub const CONFIG_VARIABLE: &str = "READYLATCH_CONFIG_INLINE";
const FORMAT_VERSION: u64 = 1;
/// Patch releases write the same arguments and config, so they count as one.
const RELEASE: &str =
    concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Original {
    version: u64,
    /// The release that wrote it. It is empty for those before 0.3.
    release: String,
    pub port: u16,
    /// The flags that inject was given. A later `inject` that lacks one goes on applying it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub flags: RawSettings,
    /// The same for the annotations of a Namespace that was in the input.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub namespace_settings: RawSettings,
    pub containers: BTreeMap<String, OriginalContainer>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub added_default_container: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub added_token: bool,
    /// The autoscaler's annotation already named our volume.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_evictable: bool,
    /// Our port was added to the mesh's excluded ports.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub excluded_port: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stopped_probe_rewrite: bool,
    /// The mesh that was detected. A later `inject` uses it if the Namespace is not in its input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mesh: Option<Mesh>,
    /// The same for the Ingress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<LoadBalancer>,
    /// A checksum of the sidecar's arguments and config as we wrote them, which shows an edit by hand.
    pub checksum: u32,
    #[serde(skip_serializing_if = "Object::is_empty")]
    pub blanks: EmptyFields,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct OriginalContainer {
    /// For each probe that points at us, its handler and the numbers that we changed.
    pub probes: BTreeMap<String, Object>,
    /// The `failureThreshold` that we gave the startupProbe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_threshold: Option<u64>,
    /// What we added to each probe's timeout, beyond the usual.
    #[serde(skip_serializing_if = "Option::is_none")]
    startup_extra_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    readiness_extra_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    liveness_extra_seconds: Option<u64>,
    /// The probes that the container did not have.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub added_probes: Vec<String>,
    /// The readiness probe that we added has no check of its own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub readiness_follows_liveness: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removed_startup_probe: Option<Value>,
    /// An httpGet or sleep hook. An exec hook stays in the command that wraps it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub post_start: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pre_stop: Option<Value>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub added_app_host: bool,
    #[serde(skip_serializing_if = "Object::is_empty")]
    pub blanks: EmptyFields,
}

impl OriginalContainer {
    pub(crate) fn extra_seconds(&self) -> PerProbe<u64> {
        let [startup, readiness, liveness] =
            [self.startup_extra_seconds, self.readiness_extra_seconds, self.liveness_extra_seconds]
                .map(Option::unwrap_or_default);
        PerProbe { startup, readiness, liveness }
    }

    pub(crate) fn set_extra_seconds(&mut self, probe: Probe, seconds: u64) {
        *match probe {
            Probe::Startup => &mut self.startup_extra_seconds,
            Probe::Readiness => &mut self.readiness_extra_seconds,
            Probe::Liveness => &mut self.liveness_extra_seconds,
        } = Some(seconds).filter(|seconds| *seconds > 0);
    }
}

impl Original {
    pub(crate) fn new(port: u16, flags: RawSettings) -> Self {
        let (version, release) = (FORMAT_VERSION, RELEASE.into());
        Self { version, release, port, flags, ..Self::default() }
    }

    pub(crate) fn is_of_this_release(&self) -> bool {
        self.is_of_release(RELEASE)
    }

    pub(crate) fn is_of_release(&self, release: &str) -> bool {
        self.release == release
    }

    /// `None` for a sidecar that was written by hand.
    pub(crate) fn read(sidecar: &Container) -> Result<Option<Self>, PlanError> {
        let Some(json) = sidecar.variable(VARIABLE).map(|json| json.replace("$$", "$")) else {
            return Ok(None);
        };
        match serde_json::from_str::<Self>(&json) {
            Ok(record) if record.version == FORMAT_VERSION => Ok(Some(record)),
            Ok(_) => Err(PlanErrorKind::LaterRecord.located_at("/spec")),
            Err(_) => Err(PlanErrorKind::DamagedRecord.located_at("/spec")),
        }
    }

    pub(crate) fn is_edited_by_hand(&self, sidecar: &Container) -> bool {
        self.checksum != checksum(sidecar)
    }

    pub(crate) fn to_variable(&self) -> String {
        escape_dollars(&serde_json::to_string(self).unwrap_or_default())
    }
}

/// FNV-1a, since unlike the standard library's hash it will be the same in every release.
pub(crate) fn checksum(sidecar: &Container) -> u32 {
    let arguments = sidecar.args.iter().map(|word| word.as_str().unwrap_or_default());
    let bytes =
        arguments.chain(sidecar.variable(CONFIG_VARIABLE)).flat_map(|text| text.bytes().chain([0]));
    bytes.fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
