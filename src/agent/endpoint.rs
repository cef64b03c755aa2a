//! Where the sidecar is, and what its answers mean.

use std::fmt;

use serde::de::DeserializeOwned;

use crate::{
    api::{control::Refusal, text},
    sidecar::state::Folder,
};

/// One container's gate in one sidecar.
#[derive(Clone)]
pub struct Endpoint {
    pub place: Place,
    /// May be left out when the sidecar has one gate.
    pub container: Option<String>,
}

#[derive(Clone)]
pub enum Place {
    /// The socket in this state folder.
    Folder(Folder),
    /// `HOST:PORT`.
    Address(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The sidecar is down, frozen or somewhere else.
    #[error("the sidecar does not answer at {place}: {why}")]
    NoAnswer { place: String, why: String },
    #[error("{place} answered {status}, but not as readylatch does")]
    NotASidecar { place: String, status: u16 },
    #[error("the sidecar refused: {}", text::one_line(&.0.message, 4096))]
    Refused(Refusal),
}

impl Endpoint {
    pub fn folder(&self) -> Option<&Folder> {
        match &self.place {
            Place::Folder(folder) => Some(folder),
            Place::Address(_) => None,
        }
    }

    /// The name that was given, or else that of the only container in the state folder.
    pub fn container_name(&self) -> Option<String> {
        self.container.clone().or_else(|| self.folder()?.only_container())
    }

    pub(super) fn host(&self) -> &str {
        match &self.place {
            Place::Folder(_) => "readylatch",
            Place::Address(address) => address,
        }
    }

    pub(super) fn decode<T: DeserializeOwned>(
        &self,
        status: u16,
        body: &[u8],
    ) -> Result<T, CallError> {
        serde_json::from_slice(body).map_err(|_| match serde_json::from_slice(body) {
            Ok(refusal) => CallError::Refused(refusal),
            Err(_) => CallError::NotASidecar { place: self.place.to_string(), status },
        })
    }

    pub(super) fn down(&self, why: impl fmt::Display) -> CallError {
        CallError::NoAnswer { place: self.place.to_string(), why: why.to_string() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.socket().display().fmt(f),
            Self::Address(address) => f.write_str(address),
        }
    }
}
