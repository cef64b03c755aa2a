//! A PostgreSQL that a test can take down.

use crate::{
    manifest::postgres,
    namespace::{Namespace, Pod},
};

pub(crate) struct Database<'a> {
    pub address: String,
    pod: Pod<'a>,
}

impl<'a> Database<'a> {
    pub(crate) fn start(namespace: &'a Namespace) -> Self {
        let pod = namespace.start(postgres(
            "db",
            "while :; do [ -e /tmp/down ] || postgres -F -N 25; sleep 1; done",
        ));
        pod.becomes_ready_after(0);
        namespace.until("it serves", || pod.exec("app", &["pg_isready"]).code == 0);
        Self { address: pod.object()["status"]["podIP"].as_str().unwrap().into(), pod }
    }

    pub(crate) fn go_down(&self) {
        self.pod.shell("touch /tmp/down; kill -INT $(head -n1 $PGDATA/postmaster.pid)");
    }

    /// Idle sessions take every connection. There are a few too many, and those keep trying.
    pub(crate) fn run_out_of_connections(&self) {
        self.pod.shell(
            "touch /tmp/full; mkfifo /tmp/idle; exec >/dev/null 2>&1
             (while [ -e /tmp/full ]; do sleep 1; done) >/tmp/idle &
             for n in $(seq 27); do while [ -e /tmp/full ]; do psql </tmp/idle; sleep 1; done & done",
        );
    }

    pub(crate) fn come_back(&self) {
        self.pod.shell("rm -f /tmp/down /tmp/full");
    }
}
