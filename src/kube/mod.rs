//! Everything that runs outside a pod. It is the Cargo feature `kube`, which the build that is copied
//! into each pod leaves out.
//!
//! | folder | job |
//! |---|---|
//! | `webhook` | injects pods as they are created |
//! | `fleet` | runs `status`, `pause` and the like in many pods, through kubectl |
//! | `inject` | decides how a pod changes, and rewrites manifests |
//! | `view` | reads pods through small typed views |
//! | `yaml` | edits YAML text in place |

pub mod fleet;
pub mod inject;
mod pod;
pub mod view;
pub mod webhook;
mod yaml;
