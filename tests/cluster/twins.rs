//! A pod and its injected twin, which go through one story side by side.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{
    manifest::injected,
    namespace::{Namespace, Pod},
    support::sleep_ms,
};

pub(crate) struct Twins<'a> {
    pub native: Pod<'a>,
    pub ours: Pod<'a>,
    namespace: &'a Namespace,
}

/// Of the app's container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub is_ready: bool,
    pub restarts: u64,
}

pub(crate) const READY: State = State { is_ready: true, restarts: 0 };
pub(crate) const UNREADY: State = State { is_ready: false, restarts: 0 };
pub(crate) const READY_AGAIN: State = State { is_ready: true, restarts: 1 };

impl<'a> Twins<'a> {
    /// Returns when the app runs in both.
    pub(crate) fn start(namespace: &'a Namespace, inject_flags: &str, pod: Value) -> Self {
        let named = |side: &str| {
            let mut pod = pod.clone();
            let name = &mut pod["metadata"]["name"];
            *name = format!("{}-{side}", name.as_str().unwrap()).into();
            pod
        };
        let native = namespace.start(named("native"));
        let ours = namespace.start(injected(inject_flags, named("ours")));
        let twins = Self { native, ours, namespace };
        twins.each(|pod| {
            namespace.until("the app runs", || pod.app()["state"]["running"].is_object())
        });
        twins
    }

    pub(crate) fn each(&self, act: impl FnMut(&Pod)) {
        [&self.native, &self.ours].into_iter().for_each(act);
    }

    pub(crate) fn run(&self, script: &str) {
        self.each(|pod| drop(pod.shell(script)));
    }

    /// For a script that ends the container, which may happen before the script has returned.
    pub(crate) fn end_with(&self, script: &str) {
        self.each(|pod| drop(pod.exec("app", &["sh", "-c", script])));
    }

    /// Both come to this state, and neither is restarted more often on the way.
    #[track_caller]
    pub(crate) fn reach(&self, wanted: State) {
        self.namespace.until(&format!("both reach {wanted:?}"), || {
            let states = self.states();
            assert!(states.iter().all(|state| state.restarts <= wanted.restarts), "{states:?}");
            states == [wanted; 2]
        });
    }

    #[track_caller]
    pub(crate) fn stay(&self, wanted: State, seconds: u64) {
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(seconds) {
            sleep_ms(1000);
            assert_eq!(self.states(), [wanted; 2], "native and ours");
        }
    }

    /// For PostgreSQL, whose readiness probe reads the table `t`. It must not take the end of a probe
    /// for a crash of its own.
    pub(crate) fn lock_a_table_until_ours_is_unready(&self) {
        self.run(
            "(echo 'begin; lock t;'; until [ -e /tmp/unlock ]; do sleep 1; done) 2>&- \
               | psql >/dev/null 2>&1 &",
        );
        // An exception to the promise: containerd kills only the shell and then waits for psql to close
        // the output, so the twin's probe hangs and leaves it ready.
        self.namespace.until("ours is unready", || self.ours.app()["ready"] == false);
        assert_eq!(self.native.app()["ready"], true);
        self.run("touch /tmp/unlock");
        self.reach(READY);
        self.each(|pod| {
            let log = self.namespace.kubectl(&format!("logs {} -c app", pod.name));
            assert_eq!(log.matches("ready to accept connections").count(), 1, "{log}");
        });
    }

    fn states(&self) -> [State; 2] {
        [&self.native, &self.ours].map(Pod::app).map(|app| State {
            is_ready: app["ready"] == true,
            restarts: app["restartCount"].as_u64().unwrap(),
        })
    }
}
