//! A model of the kubelet's probe workers (pkg/kubelet/prober/worker.go), for one container.

use fastrand::Rng;
use gate::WorkResult;
use model::{PerProbe, Probe};
use serde_json::Value;

use super::{
    sidecar::{Answer, Handler, Sidecar},
    story::{App, SECOND, STEP, Time},
};

/// A probe as the manifest has it.
#[derive(Clone, Copy)]
pub(crate) struct Spec {
    pub handler: Handler,
    pub delay: Time,
    pub period: Time,
    pub timeout: Time,
    pub failure_threshold: u64,
    success_threshold: u64,
}

pub(crate) struct Kubelet {
    pub specs: PerProbe<Option<Spec>>,
    workers: PerProbe<Worker>,
    /// Workers that are due at the same moment run in no set order.
    order: [Probe; 3],
}

/// It lasts as long as the pod, so failures short of the threshold carry over a crash.
#[derive(Clone, Copy, Default)]
struct Worker {
    next_tick: Time,
    /// A Go ticker keeps one tick for a worker that is busy.
    is_due: bool,
    last_passed: bool,
    in_a_row: u64,
    call: Option<Call>,
}

#[derive(Clone, Copy)]
struct Call {
    began_at: Time,
    /// When and what the app will answer, if the probe goes straight to it.
    direct: Option<(Time, WorkResult)>,
}

/// One run of the container.
#[derive(Default)]
pub(crate) struct Run {
    pub attempts: Vec<Attempt>,
    /// The failures in a row that the container's last run has left in each worker.
    pub inherited_failures: PerProbe<u64>,
    pub outline: Outline,
}

#[derive(Debug, Default)]
pub(crate) struct Outline {
    /// When the startupProbe passed, or the container's start if it has none.
    pub started_at: Option<Time>,
    pub latched_at: Option<Time>,
    pub first_ready_at: Option<Time>,
    pub is_ready: bool,
    pub ended_at: Time,
    pub killed_by: Option<Probe>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attempt {
    pub probe: Probe,
    pub began_at: Time,
    pub ended_at: Time,
    pub answer: Answer,
}

fn specs(pod: &Value) -> PerProbe<Option<Spec>> {
    PerProbe::from_fn(|probe| {
        let spec = pod["spec"]["containers"][0].get(format!("{}Probe", probe.into_str()))?;
        let number = |key: &str| spec[key].as_u64().unwrap_or(1);
        Some(Spec {
            handler: Handler::read(spec),
            delay: spec["initialDelaySeconds"].as_u64().unwrap_or_default() * SECOND,
            period: number("periodSeconds") * SECOND,
            timeout: number("timeoutSeconds") * SECOND,
            failure_threshold: number("failureThreshold"),
            success_threshold: number("successThreshold"),
        })
    })
}

impl Kubelet {
    pub(crate) fn new(pod: &Value, random: &mut Rng) -> Self {
        let mut order = Probe::ALL;
        random.shuffle(&mut order);
        let specs = specs(pod);
        let worker = |probe| {
            let period = specs[probe].map_or(SECOND, |spec| spec.period);
            Worker { next_tick: STEP * random.u64(..period / STEP), ..Worker::default() }
        };
        Self { specs, workers: PerProbe::from_fn(worker), order }
    }

    /// A kubelet for another pod, with the same tickers and counters.
    pub(crate) fn twin(&self, pod: &Value) -> Self {
        Self { specs: specs(pod), ..*self }
    }

    /// Runs the container until it is killed, it crashes, or the time is up.
    pub(crate) fn run(&mut self, app: &App, mut sidecar: Option<&mut Sidecar>, end: Time) -> Run {
        let mut run = Run::default();
        run.outline.started_at = self.specs.startup.is_none().then_some(app.started_at);
        if let Some(sidecar) = &mut sidecar {
            sidecar.post_start(app.started_at);
        }
        for probe in Probe::ALL {
            let worker = &mut self.workers[probe];
            (worker.call, worker.is_due) = (None, false);
            run.inherited_failures[probe] = if worker.last_passed { 0 } else { worker.in_a_row };
        }
        let end = app.crashes_at.map_or(end, |crash| crash.min(end));
        let mut now = app.started_at;
        while now < end && run.outline.killed_by.is_none() {
            if let Some(sidecar) = &mut sidecar {
                sidecar.advance(app, now);
            }
            // Twice, because a worker whose probe has just ended takes a waiting tick at once.
            for probe in self.order.into_iter().chain(self.order) {
                self.work(probe, app, sidecar.as_deref_mut(), &mut run, now);
            }
            let outline = &mut run.outline;
            // With no readiness probe, started means ready.
            outline.is_ready |= self.specs.readiness.is_none() && outline.started_at.is_some();
            outline.first_ready_at = outline.first_ready_at.or(outline.is_ready.then_some(now));
            outline.ended_at = now;
            now += STEP;
        }
        run.outline.latched_at = sidecar.and_then(|sidecar| sidecar.latched_at());
        run
    }

    fn work(
        &mut self,
        probe: Probe,
        app: &App,
        mut sidecar: Option<&mut Sidecar>,
        run: &mut Run,
        now: Time,
    ) {
        let (Some(spec), worker) = (self.specs[probe], &mut self.workers[probe]) else { return };
        while worker.next_tick <= now {
            worker.is_due |= worker.next_tick == now;
            worker.next_tick += spec.period;
        }
        // The startup probe runs until it has passed, and the others only from then on.
        let is_wanted = (probe == Probe::Startup) == run.outline.started_at.is_none()
            && now - app.started_at >= spec.delay
            && run.outline.killed_by.is_none();
        if worker.call.is_none() && std::mem::take(&mut worker.is_due) && is_wanted {
            let direct = if let Handler::Native { port } = spec.handler {
                let reply = app.ask(port, spec.timeout, now);
                Some((now + reply.takes, reply.finding))
            } else {
                sidecar.as_mut().unwrap().begin(probe, spec.handler, app, now);
                None
            };
            worker.call = Some(Call { began_at: now, direct });
        }
        let Some(Call { began_at, direct }) = worker.call else { return };
        let answer = match direct {
            Some((at, finding)) => (at <= now).then_some(Answer::bare(finding)),
            None => sidecar.unwrap().answer(probe, now - began_at >= spec.timeout),
        };
        if let Some(answer) = answer {
            worker.call = None;
            run.attempts.push(Attempt { probe, began_at, ended_at: now, answer });
            self.count(probe, spec, answer.finding, &mut run.outline, now);
        }
    }

    fn count(
        &mut self,
        probe: Probe,
        spec: Spec,
        finding: WorkResult,
        run: &mut Outline,
        now: Time,
    ) {
        // A probe that ends in an error is dropped, and the counters stay as they were.
        if finding == WorkResult::Inconclusive {
            return;
        }
        let (worker, passed) = (&mut self.workers[probe], finding == WorkResult::Passed);
        worker.in_a_row = if passed == worker.last_passed { worker.in_a_row + 1 } else { 1 };
        worker.last_passed = passed;
        if worker.in_a_row < if passed { spec.success_threshold } else { spec.failure_threshold } {
            return;
        }
        match (probe, passed) {
            (Probe::Readiness, _) => run.is_ready = passed,
            (Probe::Liveness, true) => {}
            (Probe::Startup, true) => {
                run.started_at = Some(now);
                // A new pod status pokes the readiness worker of a container that is not ready.
                self.workers.readiness.is_due = true;
            }
            (_, false) => (worker.in_a_row, run.killed_by) = (0, Some(probe)),
        }
    }
}
