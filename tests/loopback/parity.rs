//! The kubelet's verdict and the kubelet's request, for every recorded kind of answer.

use crate::support::{app::App, cases, sidecar::Sidecar};

#[test]
fn every_recorded_case_gets_the_kubelets_verdict_and_request() {
    let cases = cases::all();
    let apps: Vec<_> =
        cases.iter().map(|case| App::closed().serving(&case.routes, case.tls.as_deref())).collect();
    // Longer than the kubelet's second, for busy machines, and shorter than the slow case's two.
    let sidecar = Sidecar::with_config(
        &cases::config(&cases, |n| apps[n].address.port()),
        "--timeout 1900ms",
    );
    let mut wrong = Vec::new();
    std::thread::scope(|scope| {
        let sidecar = &sidecar;
        let ask = |n| scope.spawn(move || sidecar.get(&format!("/readyz?container=case-{n}")));
        let asked: Vec<_> =
            (0..cases.len()).map(|n| (crate::support::sleep_ms(10), ask(n)).1).collect();
        for ((case, app), answer) in cases.iter().zip(&apps).zip(asked) {
            let answer = answer.join().unwrap();
            if ((answer.code == 200) == case.kubelet.ready) == case.differs.is_some() {
                wrong.push(format!("{}: {}", case.name, answer.body));
            }
            let recorded = case
                .kubelet
                .request
                .iter()
                .flatten()
                .map(|line| line.replace("{host}:{port}", &app.address.to_string()));
            let recorded: Vec<_> = recorded.collect();
            if !recorded.is_empty() && app.requests().first() != Some(&recorded) {
                wrong.push(format!("{}: sent {:?}", case.name, app.requests().first()));
            }
        }
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
