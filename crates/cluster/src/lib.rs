//! Everything of readylatch that runs outside a pod. The build that is copied into each pod leaves it out.
//!
//! | module | job |
//! |---|---|
//! | `controller` | records restarts, backs out of a workload that can't start with the sidecar, and answers the hold on peers |
//! | `webhook` | injects pods as they are created |
//! | `fleet` | runs `status`, `pause` and the like in many pods, through kubectl |
//! | `manifests` | has the commands `inject` and `eject` |
//!
//! They read a live pod's state through `pod`, and a container's probes and settings through `setup`. The
//! first two run a `server` and keep a `cache` of what the `api_server` has. The controller tells the others
//! what it has found in a `report`.

#![cfg_attr(test, allow(clippy::restriction))]

mod api_server;
mod cache;
mod controller;
pub mod fleet;
mod manifests;
mod pod;
mod report;
mod server;
mod setup;
mod time;
mod webhook;

use runtime::terminal::{CliError, block_on};

pub use self::manifests::get_past_helm;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the restarts that the controller has recorded, with their causes
    History(Box<fleet::HistoryArguments>),
    /// Say what to change in the workloads that have been restarted, or nearly so
    Advise(Box<fleet::AdviseArguments>),
    /// Put the sidecar in front of the probes of the workloads in some manifests
    Inject(manifests::InjectArguments),
    /// Give back the manifests as they were before inject
    Eject(manifests::EjectArguments),
    /// Run the admission webhook, which injects pods as they are created. deploy/chart installs it
    Webhook(Box<webhook::WebhookArguments>),
    /// Run the controller, which records restarts, backs out and answers the hold on peers. deploy/chart installs it
    Controller(Box<controller::ControllerArguments>),
    /// Say whether this pod has got the sidecar. This is what `helm test` runs
    #[command(hide = true)]
    SelfTest(webhook::SelfTestArguments),
}

impl Command {
    pub fn run(self) -> Result<(), CliError> {
        match self {
            Self::History(arguments) => block_on(fleet::history(*arguments)),
            Self::Advise(arguments) => block_on(fleet::advise(*arguments)),
            Self::Inject(arguments) => manifests::inject(arguments),
            Self::Eject(arguments) => manifests::eject(&arguments),
            Self::Webhook(arguments) => block_on(webhook::run(*arguments)),
            Self::Controller(arguments) => block_on(controller::run(*arguments)),
            Self::SelfTest(arguments) => webhook::self_test(arguments),
        }
    }
}
