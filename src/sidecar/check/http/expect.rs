//! Judges a whole HTTP answer.

use crate::{
    api::cause::Cause,
    config::check::{Expect, Pattern},
    sidecar::check::error::CheckError,
};

impl Expect {
    pub(super) fn names_status(&self, status: u16) -> bool {
        self.statuses.iter().any(|range| range.contains(&status))
    }

    pub(super) fn error_in(&self, status: u16, body: &[u8]) -> Option<CheckError> {
        let mismatch = |what: String| {
            CheckError::new(Cause::BodyMismatch, format!("answered {status}, but {what}"))
        };
        self.status_error(status).or_else(|| self.body_mismatch(body).map(mismatch))
    }

    fn status_error(&self, status: u16) -> Option<CheckError> {
        // To the kubelet (`DoHTTPProbe`), a redirect that it does not follow is a pass.
        let is_accepted = if self.statuses.is_empty() {
            (200..400).contains(&status)
        } else {
            self.names_status(status)
        };
        let answered = || format!("answered {status}");
        Some(match status {
            _ if is_accepted => return None,
            429 => CheckError::new(Cause::Throttled, answered())
                .hinting("is a rate limiter in front of the health route? Exempt it"),
            404 => CheckError::new(Cause::BadStatus, answered()).hinting(
                "does this image serve the probe's `httpGet.path`, or is it older than the manifest?",
            ),
            400..600 => CheckError::new(Cause::BadStatus, answered()),
            200..400 => CheckError::new(Cause::BadStatus, format!("answered {status}, not an expected status")),
            _ => CheckError::new(Cause::BadResponse, format!("answered {status}, which is no final status")),
        })
    }

    fn body_mismatch(&self, body: &[u8]) -> Option<String> {
        if let Some(Pattern(regex)) = &self.body
            && !regex.is_match(&String::from_utf8_lossy(body))
        {
            return Some(format!("the body does not match `{}`", regex.as_str().escape_debug()));
        }
        if self.json.is_empty() {
            return None;
        }
        let without_bom = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let Ok(document) = serde_json::from_slice::<serde_json::Value>(without_bom) else {
            return Some("the body is not JSON of at most 10 KiB".into());
        };
        let (pointer, wanted) = self.json.iter().find(|(pointer, wanted)| {
            !document.pointer(pointer).is_some_and(|found| {
                found == wanted
                    || (found.is_f64() != wanted.is_f64() && found.as_f64() == wanted.as_f64())
            })
        })?;
        Some(format!("{pointer} is not {wanted}"))
    }
}
