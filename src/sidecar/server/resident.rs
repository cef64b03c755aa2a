//! The two calls of a resident. They are taken only on the control socket, even where loopback has
//! control, because whoever makes them gives the verdicts.

use super::context::{JsonLine, RequestContext};
use crate::api::control::{Joined, Refusal, RefusalReason, StandbySettings};

/// The first file that comes with the call is the pipe, and the others are those of the hook.
pub async fn join(context: RequestContext) -> Result<JsonLine<Joined>, Refusal> {
    let (id, monitor, mut files) =
        (id_of(&context)?, context.monitor()?, context.passed_files().into_iter());
    let pipe = files.next().ok_or_else(|| context.bad_request("no pipe came with the call"))?;
    let accepted = monitor.resident().join(id, pipe).map_err(|error| context.bad_request(error))?;
    if accepted {
        tracing::info!(container = monitor.name(), "the resident has joined");
        monitor
            .attach(
                context.parameters.files.clone().unwrap_or_default(),
                files.collect(),
                context.state.access.detail,
            )
            .await;
    }
    let settings =
        StandbySettings { address: context.state.address, detail: context.state.access.detail };
    Ok(JsonLine(Joined { accepted, standby: monitor.offer_standby(settings) }))
}

pub async fn report(context: RequestContext) -> Result<JsonLine<()>, Refusal> {
    let (id, monitor) = (id_of(&context)?, context.monitor_for_probe()?);
    monitor.resident().report(id, context.json()?);
    Ok(JsonLine(()))
}

fn id_of(context: &RequestContext) -> Result<u64, Refusal> {
    if context.caller.address.is_some() {
        return Err(
            context.refuse(RefusalReason::Forbidden, "this route needs the socket in --state-dir")
        );
    }
    context.parameters.id.ok_or_else(|| context.bad_request("give an ?id="))
}
