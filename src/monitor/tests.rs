//! The real monitor in paused time. Each check is a command, and the test is the resident that runs it,
//! so nothing waits for a socket or a thread.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader},
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use gate::OverrideKind;
use model::{
    Cause, ContainerStatus, ExecResult, ExecStep, Exit, MonotonicMs, Phase,
    Probe::{self, *},
    RunTask, Sender,
    Status::{self, *},
    Task,
    config::{Defaults, file},
};
use tokio::time::{Instant, sleep, timeout};

use super::{Answer, ContainerMonitor, Cutoff, Sidecar, StartReason};

/// Stands in for the node's clock, and goes by that of the test's own runtime.
pub(crate) fn now() -> MonotonicMs {
    static ZERO: LazyLock<Instant> = LazyLock::new(|| Instant::now() - secs(30));
    MonotonicMs(gate::millis(ZERO.elapsed()))
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Default)]
struct Program {
    code: i32,
    output: String,
    takes: Duration,
    runs: usize,
}

struct Pod {
    monitor: Arc<ContainerMonitor>,
    programs: Arc<Mutex<HashMap<String, Program>>>,
}

const CHECKS: &str = "readiness: [{exec: {command: [ready]}, timeout: 2s}], \
    liveness: [{exec: {command: [live]}, timeout: 2s}], livenessFailureThreshold: 3";
const DEPENDENCY: &str = "dependsOn: [{exec: {command: [db]}, timeout: 1s}]";
const PROGRESS: &str =
    "progress: {exec: {command: [progress]}, timeout: 1s}, stallTimeout: 30s, holdWhen: progress";

impl Pod {
    /// A program passes at once until the test says otherwise.
    async fn start(settings: &[&str]) -> Self {
        let config = format!("{{version: 1, containers: {{app: {{{}}}}}}}", settings.join(", "));
        let containers = file::parse(&config, &Defaults::default()).unwrap();
        let sidecar = Sidecar::start(containers, ms(100), None, StartReason::Container, None);
        let pod = Self { monitor: sidecar.unwrap().containers.remove(0), programs: Arc::default() };
        let (tasks, pipe) = std::io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&tasks, true).unwrap();
        assert!(pod.monitor.resident().join(1, pipe.into()).unwrap());
        let (monitor, programs) = (pod.monitor.clone(), pod.programs.clone());
        tokio::spawn(async move {
            loop {
                for line in BufReader::new(&tasks).lines().map_while(Result::ok) {
                    let task = serde_json::from_str(&line).unwrap();
                    tokio::spawn(run_task(task, monitor.clone(), programs.clone()));
                }
                sleep(ms(10)).await;
            }
        });
        pod.monitor.reset(Some("first"), None).await;
        pod
    }

    async fn ready(settings: &[&str]) -> Self {
        let pod = Self::start(settings).await;
        assert_eq!(pod.ask(Readiness).await, (Pass, None));
        assert_eq!(pod.ask(Liveness).await, (Pass, None));
        // The dependencies are verified in the background.
        sleep(secs(1)).await;
        pod
    }

    fn set(&self, program: &str, code: i32, output: &str, takes: Duration) {
        let program = (program.into(), Program { code, output: output.into(), takes, runs: 0 });
        self.programs.lock().unwrap().extend([program]);
    }

    fn fail(&self, program: &str, output: &str) {
        self.set(program, 1, output, ms(0));
    }

    fn mend(&self, program: &str) {
        self.set(program, 0, "", ms(0));
    }

    fn runs(&self, program: &str) -> usize {
        self.programs.lock().unwrap()[program].runs
    }

    /// The next probe of the kubelet's, which comes too late to share the last one's result.
    async fn answer(&self, probe: Probe, cutoff: Option<Duration>) -> Answer {
        sleep(ms(200)).await;
        let cutoff = cutoff.map_or(Cutoff::Never, |time| Cutoff::Timeout(Instant::now() + time));
        self.monitor.probe(probe, Sender::Kubelet, cutoff).await
    }

    async fn ask(&self, probe: Probe) -> (Status, Option<Cause>) {
        verdict(&self.answer(probe, None).await)
    }

    async fn status(&self) -> ContainerStatus {
        self.monitor.status().await
    }

    fn failures(&self) -> u32 {
        self.monitor.liveness_failures().in_a_row
    }

    /// The probe, the message and `recovered`, for the present run.
    async fn last_failure(&self) -> Option<(Probe, String, bool)> {
        let failure = self.status().await.boots.pop()?.last_failure?;
        Some((failure.probe, failure.message, failure.recovered))
    }
}

async fn run_task(
    RunTask { id, task, timeout_ms, .. }: RunTask,
    monitor: Arc<ContainerMonitor>,
    programs: Arc<Mutex<HashMap<String, Program>>>,
) {
    let Task::Command(words) = task else { panic!("no check reads a file") };
    programs.lock().unwrap().entry(words[0].clone()).or_default().runs += 1;
    let Program { code, output, takes, .. } = programs.lock().unwrap()[&words[0]].clone();
    let exit = match timeout(ms(timeout_ms), sleep(takes)).await {
        Ok(()) => Exit::Exited(code),
        Err(_) => Exit::TimedOut { after_ms: timeout_ms },
    };
    monitor.resident().report(id, ExecResult::bare(exit, output));
}

fn verdict(answer: &Answer) -> (Status, Option<Cause>) {
    (answer.status, answer.cause())
}

fn message(answer: &Answer) -> String {
    answer.message(model::Detail::Full)
}

const FAILS: (Status, Option<Cause>) = (Fail, Some(Cause::ExecFailed));

#[tokio::test(start_paused = true)]
async fn liveness_waits_for_the_latch_which_a_reset_clears() {
    let pod = Pod::start(&[CHECKS]).await;
    pod.fail("ready", "migrating");
    pod.fail("live", "deadlock");
    assert_eq!(pod.ask(Liveness).await, (Warn, Some(Cause::Starting)));
    // That probe has started the startup check in the background.
    assert!(message(&pod.answer(Liveness, None).await).ends_with("code 1: migrating"));
    assert_eq!(pod.runs("live"), 0);
    pod.mend("ready");
    assert_eq!(pod.ask(Readiness).await, (Pass, None));
    assert_eq!(pod.ask(Liveness).await, FAILS);
    pod.monitor.reset(Some("second"), None).await;
    assert_eq!(pod.ask(Liveness).await, (Warn, Some(Cause::Starting)));
}

#[tokio::test(start_paused = true)]
async fn a_result_from_before_a_reset_sets_no_latch() {
    let pod = Pod::start(&[CHECKS]).await;
    pod.set("ready", 0, "", secs(1));
    let reset = async {
        sleep(ms(700)).await;
        pod.monitor.reset(Some("second"), None).await
    };
    assert_eq!(tokio::join!(pod.ask(Readiness), reset).0, (Fail, Some(Cause::Starting)));
    assert!(!pod.status().await.latched);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_cannot_wait_is_answered_and_the_real_result_is_recorded() {
    let pod = Pod::ready(&[CHECKS]).await;
    pod.set("live", 1, "too slow", secs(1));
    assert_eq!(verdict(&pod.answer(Liveness, Some(ms(300))).await), (Fail, Some(Cause::Timeout)));
    assert_eq!(pod.failures(), 0);
    sleep(secs(1)).await;
    assert_eq!(pod.failures(), 1);
    assert!(pod.last_failure().await.unwrap().1.ends_with("too slow"));
}

#[tokio::test(start_paused = true)]
async fn a_caller_does_not_inherit_the_timeout_of_an_earlier_one() {
    let check = "[{exec: {command: [both]}, timeout: 2s}]";
    let pod = Pod::ready(&[&format!("readiness: {check}, liveness: {check}")]).await;
    pod.set("both", 0, "", secs(9));
    let later = async {
        sleep(secs(1)).await;
        pod.set("both", 0, "", ms(1900));
        pod.ask(Liveness).await
    };
    assert_eq!(
        tokio::join!(pod.ask(Readiness), later),
        ((Fail, Some(Cause::Timeout)), (Pass, None))
    );
}

#[tokio::test(start_paused = true)]
async fn callers_that_hang_up_leave_one_probe_behind() {
    let pod = Pod::ready(&[CHECKS]).await;
    pod.set("live", 1, "", secs(1));
    for _ in 0..50 {
        let probe = pod.monitor.probe(Liveness, Sender::Kubelet, Cutoff::Never);
        assert!(timeout(ms(1), probe).await.is_err());
    }
    sleep(secs(2)).await;
    assert_eq!((pod.runs("live"), pod.failures()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_check_with_no_timeout_lasts_as_long_as_its_caller_waits() {
    let pod = Pod::ready(&["liveness: [{exec: {command: [live]}}]"]).await;
    pod.set("live", 0, "", secs(5));
    assert_eq!(pod.ask(Liveness).await, (Pass, None));
    assert!(timeout(secs(3), pod.ask(Liveness)).await.is_err());
    sleep(ms(100)).await;
    assert!(pod.last_failure().await.unwrap().1.contains("timed out"));
}

#[tokio::test(start_paused = true)]
async fn a_failure_of_startup_does_not_stand_once_another_probe_has_passed() {
    let pod = Pod::start(&[CHECKS]).await;
    pod.fail("ready", "loading");
    pod.ask(Startup).await;
    pod.mend("ready");
    pod.ask(Readiness).await;
    pod.fail("ready", "overloaded");
    pod.ask(Readiness).await;
    assert!(pod.last_failure().await.unwrap().1.ends_with("overloaded"));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_would_be_spared_does_not_wait_for_a_check_with_no_timeout() {
    let pod = Pod::ready(&["liveness: [{exec: {command: [live]}}], observe: true"]).await;
    pod.set("live", 1, "at last", secs(5));
    let answer = timeout(ms(1150), pod.ask(Liveness)).await;
    assert_eq!(answer, Ok((Warn, Some(Cause::Observing))));
    sleep(secs(5)).await;
    assert!(pod.status().await.hold.unwrap().reason.ends_with("at last"));
}

#[tokio::test(start_paused = true)]
async fn a_dependency_that_is_down_holds_liveness_until_max_hold() {
    let pod = Pod::ready(&[CHECKS, DEPENDENCY, "maxHold: 1m"]).await;
    pod.fail("live", "no connection");
    assert_eq!(pod.ask(Liveness).await, FAILS);
    pod.fail("db", "");
    let held = pod.answer(Liveness, None).await;
    assert_eq!((verdict(&held), pod.failures()), ((Warn, Some(Cause::DependencyDown)), 0));
    let expected = "because a dependency is down (`db` exited with code 1); liveness check: \
                    `live` exited with code 1: no connection";
    assert!(message(&held).ends_with(expected), "{}", message(&held));
    sleep(secs(60)).await;
    assert!(message(&pod.answer(Liveness, None).await).starts_with("the hold ran out after 1m"));
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_cannot_wait_for_a_dependency_goes_by_its_last_answer() {
    let pod = Pod::ready(&[CHECKS, DEPENDENCY]).await;
    pod.fail("live", "no connection");
    pod.set("db", 1, "", ms(800));
    let first = pod.answer(Liveness, Some(ms(300))).await;
    assert_eq!((verdict(&first), message(&first).ends_with("no connection")), (FAILS, true));
    sleep(secs(1)).await;
    let second = pod.answer(Liveness, Some(ms(300))).await;
    assert_eq!(verdict(&second), (Warn, Some(Cause::DependencyDown)));
}

#[tokio::test(start_paused = true)]
async fn a_dependency_that_was_never_up_grants_no_hold() {
    let pod = Pod::start(&[CHECKS, DEPENDENCY, PROGRESS]).await;
    pod.fail("db", "");
    pod.ask(Readiness).await;
    assert_eq!(pod.ask(Liveness).await, (Pass, None));
    sleep(secs(40)).await;
    pod.fail("live", "");
    assert_eq!(pod.ask(Liveness).await, FAILS);
    assert!(pod.status().await.warnings[0].contains("grants no hold"));
    pod.set("progress", 0, "step 2", ms(500));
    assert_eq!(pod.ask(Liveness).await, (Warn, Some(Cause::Recovering)));
}

#[tokio::test(start_paused = true)]
async fn progress_holds_liveness_for_as_long_as_it_changes() {
    let pod = Pod::ready(&[CHECKS, DEPENDENCY, PROGRESS]).await;
    pod.fail("live", "");
    for step in ["step 1", "step 2"] {
        sleep(secs(40)).await;
        pod.set("progress", 0, step, ms(0));
        assert_eq!(pod.ask(Liveness).await, (Warn, Some(Cause::Recovering)));
    }
    assert_eq!(pod.status().await.progress.unwrap().last_seen, "step 2");
    sleep(secs(40)).await;
    assert_eq!(pod.ask(Liveness).await, FAILS);
}

#[tokio::test(start_paused = true)]
async fn a_dependency_that_is_down_is_not_kept_waiting_by_a_slow_look_at_the_progress() {
    let pod = Pod::ready(&[CHECKS, DEPENDENCY, PROGRESS]).await;
    pod.fail("live", "");
    pod.fail("db", "");
    pod.set("progress", 0, "", secs(5));
    let answer = timeout(ms(300), pod.ask(Liveness)).await;
    assert_eq!(answer, Ok((Warn, Some(Cause::DependencyDown))));
}

#[tokio::test(start_paused = true)]
async fn a_restart_is_blamed_on_liveness_only_at_its_threshold_and_only_by_the_kubelets_probes() {
    for (from_kubelet, blamed) in
        [(2, "the sidecar did not see why"), (3, "liveness failed 3 times")]
    {
        let pod = Pod::ready(&[CHECKS]).await;
        for output in ["no database", "no threads", "no threads"].iter().take(from_kubelet) {
            pod.fail("live", output);
            pod.ask(Liveness).await;
            pod.monitor.probe(Liveness, Sender::Other, Cutoff::Never).await;
        }
        pod.monitor.reset(Some("second"), None).await;
        let ending = pod.status().await.ending.unwrap().message;
        assert!(ending.starts_with(blamed), "{ending}");
        let tells_both = ending.contains("no database; last `live` exited with code 1: no threads");
        assert_eq!(tells_both, from_kubelet == 3, "{ending}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_pass_that_the_kubelet_has_seen_ends_its_count() {
    let pod = Pod::ready(&[CHECKS]).await;
    pod.fail("live", "");
    pod.ask(Liveness).await;
    pod.mend("live");
    sleep(secs(1)).await;
    pod.monitor.probe(Liveness, Sender::Other, Cutoff::Never).await;
    assert_eq!(pod.failures(), 1);
    pod.ask(Liveness).await;
    assert_eq!(pod.failures(), 0);
}

#[tokio::test(start_paused = true)]
async fn readiness_does_not_bury_a_failure_of_liveness_that_still_stands() {
    let pod = Pod::ready(&[CHECKS]).await;
    let failure = |probe, name, output, recovered| {
        Some((probe, format!("`{name}` exited with code 1: {output}"), recovered))
    };
    pod.fail("live", "deadlock");
    pod.fail("ready", "stopping");
    pod.ask(Liveness).await;
    pod.ask(Readiness).await;
    assert_eq!(pod.last_failure().await, failure(Liveness, "live", "deadlock", false));
    pod.mend("live");
    pod.ask(Liveness).await;
    pod.ask(Readiness).await;
    assert_eq!(pod.last_failure().await, failure(Readiness, "ready", "stopping", false));
    pod.mend("ready");
    pod.ask(Readiness).await;
    assert_eq!(pod.last_failure().await, failure(Readiness, "ready", "stopping", true));
}

#[tokio::test(start_paused = true)]
async fn a_longer_timeout_is_suggested_only_for_an_app_that_was_slow_and_has_not_said_it_is_unwell()
{
    let pod = Pod::ready(&[CHECKS]).await;
    let hint_after = async |programs: &[(i32, Duration)]| {
        for (code, takes) in programs {
            pod.set("live", *code, "", *takes);
            pod.ask(Liveness).await;
        }
        pod.set("live", 0, "", secs(9));
        pod.answer(Liveness, None).await.reason.unwrap().hint
    };
    assert_eq!(hint_after(&[(0, ms(10))]).await, None);
    assert!(hint_after(&[(0, ms(1500))]).await.unwrap().contains("raise the livenessProbe's"));
    assert_eq!(hint_after(&[(0, ms(1500)), (0, secs(9)), (1, ms(0)), (0, secs(9))]).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_pause_spares_the_app_and_status_shows_what_its_end_would_bring() {
    let pod = Pod::ready(&[CHECKS]).await;
    pod.monitor.begin_override(OverrideKind::Pause, secs(60), None).await.unwrap();
    pod.fail("live", "deadlock");
    assert_eq!((pod.ask(Liveness).await, pod.runs("live")), ((Warn, Some(Cause::Paused)), 0));
    let status = pod.status().await;
    assert_eq!(status.phase, Phase::Paused);
    assert_eq!(status.probes.last().unwrap().checks[0].body.as_deref(), Some("deadlock"));
    assert_eq!(pod.last_failure().await, None);
    sleep(secs(60)).await;
    assert_eq!(pod.ask(Liveness).await, FAILS);
    assert!(pod.status().await.timeline.iter().any(|it| it.message == "the pause ran out"));
}

#[tokio::test(start_paused = true)]
async fn a_wrapped_command_is_run_only_when_the_gate_needs_it_and_can_be_held() {
    let pod = Pod::start(&["execReadiness: true", DEPENDENCY]).await;
    let wrap = async |probe, code| {
        let ExecStep::Run { generation } = pod.monitor.begin_exec(probe, Cutoff::Never).await
        else {
            return None;
        };
        let result = ExecResult { generation, ..ExecResult::bare(Exit::Exited(code), "".into()) };
        Some(verdict(&pod.monitor.end_exec(probe, &result, Cutoff::Never).await))
    };
    assert_eq!(wrap(Liveness, 1).await, None);
    assert_eq!(wrap(Readiness, 0).await, Some((Pass, None)));
    assert_eq!(wrap(Liveness, 1).await, Some(FAILS));
    sleep(secs(1)).await;
    pod.fail("db", "");
    assert_eq!(wrap(Liveness, 1).await, Some((Warn, Some(Cause::DependencyDown))));
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_keeps_changing_its_words_is_logged_once_a_minute() {
    let pod = Pod::ready(&[CHECKS]).await;
    let before = pod.status().await.timeline.len();
    for word in "ant bee cat dog eel fox gnu hen ibis jay".split(' ') {
        pod.fail("ready", word);
        pod.ask(Readiness).await;
    }
    assert_eq!(pod.status().await.timeline.len(), before + 6);
    sleep(secs(60)).await;
    pod.ask(Readiness).await;
    assert!(pod.status().await.timeline.pop().unwrap().message.ends_with("jay"));
}
