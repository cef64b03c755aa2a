//! What a container's holds need of its liveness probe, and what the user is told of them.

use std::time::Duration;

use crate::{
    config::{check_spec::DurationSpec, model::ContainerSpec},
    gate::LatchOn,
};

/// For the dependencies, which are asked side by side, and again for a look at the progress.
const CHECK_SECONDS: u64 = 1;

/// Gives the holds' checks their time, and returns how much longer a liveness probe may now take.
pub fn allow_time(spec: &mut ContainerSpec) -> u64 {
    for check in spec.depends_on.iter_mut().flatten() {
        check.value.timeout = Some(DurationSpec(Duration::from_secs(CHECK_SECONDS)));
    }
    let (holds, progress) = (spec.holds(), spec.progress.as_ref());
    let asks_for_progress = holds.progress && progress.is_some_and(|it| it.value.check().is_some());
    CHECK_SECONDS * (u64::from(holds.dependency) + u64::from(asks_for_progress))
}

/// The flags that are in force. A check's URL may hold a secret, so it is left out.
pub fn flags(spec: &ContainerSpec) -> Vec<&'static str> {
    let holds = spec.holds();
    let flags = [
        ("--depends-on", holds.dependency),
        ("--hold-when busy", holds.busy),
        ("--hold-when progress", holds.progress),
        ("--observe", holds.observe),
        ("--latch-on live", spec.latch_on == Some(LatchOn::Live)),
    ];
    flags.into_iter().filter_map(|(flag, is_on)| is_on.then_some(flag)).collect()
}

pub fn has_tcp_dependency(spec: &ContainerSpec) -> bool {
    spec.depends_on.iter().flatten().any(|check| check.value.tcp_socket.is_some())
}
