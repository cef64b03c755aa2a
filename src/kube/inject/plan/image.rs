//! Which image the sidecar gets.

use serde_json::Value;

use super::{
    decision::{PlanError, PlanErrorKind},
    json::Get,
    pod::NAME,
    record::Record,
};
use crate::api::VERSION;

/// Earlier releases wrote these as the default, so nobody chose them.
const EARLIER_DEFAULTS: [&str; 2] = ["readylatch:0.1.0", "readylatch:0.2.0"];

/// `existing` is the sidecar that an earlier inject wrote, with the record `earlier`. Its image is
/// kept, since other tools change it there.
///
/// People tag their own builds as they like, so a tag does not say which release an image is. The
/// image that an earlier release was given would refuse what we write now, and the pod would never
/// start. So the user has to name the image once more.
pub fn choose(
    wanted: Option<&str>,
    existing: Option<&Value>,
    earlier: &Record,
) -> Result<String, PlanError> {
    let default = format!("{NAME}:{VERSION}");
    let found = existing.and_then(|sidecar| sidecar.at("image").as_str());
    match (wanted, found.filter(|image| *image != default && !EARLIER_DEFAULTS.contains(image))) {
        (Some(image), _) => Ok(image.into()),
        (None, None) => Ok(default),
        (None, Some(image)) if earlier.is_of_this_release() => Ok(image.into()),
        (None, Some(_)) => Err(PlanErrorKind::ImageOfEarlierRelease.at("/spec")),
    }
}
