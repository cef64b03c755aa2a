//! Finds the container that a caller means.

use crate::api::text;

#[derive(Debug, thiserror::Error)]
pub enum UnknownContainer {
    #[error("no container is named `{name}`; this sidecar watches: {known}")]
    NoSuchName { name: String, known: String },
    #[error("name a container with ?container= or --container; this sidecar watches: {known}")]
    NotNamed { known: String },
}

/// The name may be left out if there is one container.
pub(super) fn find<'a, T>(
    containers: &'a [T],
    name: Option<&str>,
    name_of: impl Fn(&T) -> &str,
) -> Result<&'a T, UnknownContainer> {
    let found = match (name, containers) {
        (None, [only]) => Some(only),
        (None, _) => None,
        (Some(name), all) => all.iter().find(|container| name_of(container) == name),
    };
    found.ok_or_else(|| {
        let known = Vec::from_iter(containers.iter().map(name_of)).join(", ");
        match name {
            Some(name) => UnknownContainer::NoSuchName { name: text::one_line(name, 63), known },
            None => UnknownContainer::NotNamed { known },
        }
    })
}
