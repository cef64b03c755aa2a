//! Which image the sidecar gets, and what that release can be asked to do.

use serde_json::Value;

use super::{
    json::{Get, items},
    pod::NAME,
};
use crate::api::VERSION;

pub const SUPERVISE: &str = "--supervise";

pub struct Image {
    pub reference: String,
    /// It would refuse `--supervise` and the config's keys for a startupProbe, and never start.
    pub is_release_0_1: bool,
}

impl Image {
    /// `existing` is the sidecar that an earlier inject wrote. Its image is kept, since other tools
    /// change it there, unless it is the default of an earlier release.
    pub fn choose(wanted: Option<&str>, existing: Option<&Value>) -> Self {
        let kept = existing
            .and_then(|sidecar| sidecar.at("image").as_str())
            .filter(|image| wanted.is_none() && *image != format!("{NAME}:0.1.0"));
        let reference = wanted.or(kept).map_or_else(|| format!("{NAME}:{VERSION}"), String::from);
        let was_supervised =
            existing.is_some_and(|sidecar| items(sidecar.at("args")).any(|word| word == SUPERVISE));
        // People tag their own builds as they like, so a tag says little unless it is our version.
        let is_release_0_1 = release(&reference) == Some((0, 1))
            || (kept.is_some() && !was_supervised && !reference.contains(&format!(":{VERSION}")));
        Self { reference, is_release_0_1 }
    }
}

/// The major and minor version in a tag such as `0.1.0` or `v0.1`.
fn release(reference: &str) -> Option<(u32, u32)> {
    let (_, tag) = reference.split('@').next()?.rsplit_once(':')?;
    let mut numbers = tag.trim_start_matches('v').split(['.', '-']).map(|part| part.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}
