//! The hold on peers: the sidecar with a stand-in for the controller, and the controller with one for
//! the API server.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    app::App,
    assert_has, eventually,
    process::{readylatch, run},
    sidecar::{Sidecar, broken},
};

fn verdict(is_held: bool, outcome: &str) -> String {
    json!({"is_held": is_held, "failing": 3, "replicas": 4, "canary": {"pod": "shop-1", "outcome": outcome, "run": 7}}).to_string()
}

/// A broken app, and the folder with its sidecar's state and token.
fn calling(controller: &App) -> (App, Sidecar, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let token = folder.path().join("token");
    fs::write(&token, "first\n").unwrap();
    let flags = format!(
        "--hold-when peers --controller {} --token-file {}",
        controller.address,
        token.display()
    );
    let (app, sidecar) = broken(|flags| Sidecar::with_state(folder.path(), flags), &flags);
    (app, sidecar, folder)
}

/// The call has one second, which a busy machine can use up. So each answer gets several tries.
#[track_caller]
fn becomes(sidecar: &Sidecar, wanted: &str, in_status: &str) {
    eventually(wanted, || {
        sidecar.verdict("/livez") == wanted && sidecar.run("status").ok().contains(in_status)
    });
}

#[test]
fn only_a_failure_of_liveness_is_reported_and_the_controller_decides_whether_it_is_held() {
    let controller = App::answering(200, &verdict(true, "not_ready"));
    let (app, sidecar, folder) = calling(&controller);
    assert_eq!(sidecar.verdict("/readyz"), "500 fail bad_status");
    app.answer(200, "");
    assert_eq!(
        (sidecar.verdict("/livez"), &sidecar.status()["peers"]),
        ("200 pass".into(), &json!(null))
    );
    assert_eq!(controller.requests().len(), 0);

    app.answer(500, "");
    let reason =
        "3 of 4 replicas are failing, and the canary shop-1 was restarted and has not become ready";
    becomes(&sidecar, "200 warn peers_failing", reason);
    let status = sidecar.status();
    assert_eq!(
        [&status["hold"]["name"], &status["peers"]["canary"]["pod"]],
        ["peers_failing", "shop-1"]
    );
    let call = controller.requests().remove(0);
    assert!(
        call[0].starts_with("POST /peers?container=app ")
            && call.contains(&"authorization: Bearer first".into()),
        "{call:?}"
    );

    fs::write(folder.path().join("token"), "second").unwrap();
    controller.answer(200, &verdict(false, "cured"));
    becomes(&sidecar, "500 fail bad_status", "shop-1 was cured by its restart");
    assert!(controller.requests().pop().unwrap().contains(&"authorization: Bearer second".into()));
    assert!(!sidecar.log().contains("second"));
    app.answer(200, "");
    assert_eq!(
        (sidecar.verdict("/livez"), &sidecar.status()["peers"]),
        ("200 pass".into(), &json!(null))
    );
}

#[test]
fn with_no_verdict_nothing_is_held_and_status_says_why() {
    let controller = App::answering(200, &verdict(false, "restarting"));
    let (_app, sidecar, folder) = calling(&controller);
    for (reply, why) in [
        (
            json!({"raw": "", "then": "stall"}),
            "can't be reached within 1s; does a NetworkPolicy block it?",
        ),
        (json!({"then": "reset"}), "can't be reached: "),
        (json!({"status": 401, "body": "not yours"}), "answered 401: not yours"),
        (json!({"status": 500, "body": verdict(true, "restarting")}), "answered 500"),
        (json!({"status": 200, "pad": 100_000}), "answered 200: no verdict"),
    ] {
        controller.set_routes(&json!({"*": reply}));
        becomes(&sidecar, "500 fail bad_status", why);
    }
    fs::remove_file(folder.path().join("token")).unwrap();
    becomes(&sidecar, "500 fail bad_status", "was not asked, for lack of");
    sidecar.post("/poststart");
    assert_has(&sidecar.status()["warnings"].to_string(), "nothing was held");
}

#[test]
fn a_hold_goes_on_without_the_controller_and_the_next_one_is_told_of_its_canary() {
    let controller = App::answering(200, &verdict(true, "restarting"));
    let (app, sidecar, _folder) = calling(&controller);
    becomes(&sidecar, "200 warn peers_failing", "is being restarted first");
    controller.answer(503, "not ready");
    becomes(&sidecar, "200 warn peers_failing", "the hold went on, although the controller");
    let last_call = || controller.requests().pop().unwrap().remove(0);
    sidecar.verdict("/livez");
    assert_has(&last_call(), "?container=app&canary=shop-1&canary_run=7 ");

    app.answer(200, "");
    assert_eq!(sidecar.verdict("/livez"), "200 pass");
    app.answer(500, "");
    becomes(&sidecar, "500 fail bad_status", "nothing was held");
    assert_has(&last_call(), "?container=app ");
}

#[test]
fn a_restarted_app_tells_the_controller_whether_it_is_alive_although_it_is_not_ready() {
    let (controller, app) = (App::answering(200, "null"), App::answering(503, ""));
    let token = tempfile::NamedTempFile::new().unwrap();
    let sidecar = Sidecar::start(&format!(
        "--ready tcp://127.0.0.1:1 --live {} --hold-when peers --controller {} --token-file {}",
        app.url("/"),
        controller.address,
        token.path().display()
    ));
    (0..2).for_each(|_| drop(sidecar.post("/poststart")));
    eventually("it calls", || {
        sidecar.verdict("/livez") == "200 warn starting" && !controller.requests().is_empty()
    });
    assert_has(&controller.requests()[0][0], "POST /peers?container=app&is_booting=true ");
    app.answer(200, "");
    eventually("it says that liveness passes", || {
        assert_eq!(sidecar.verdict("/livez"), "200 warn starting");
        controller.requests().pop().unwrap()[0].contains("&is_booting=true&is_alive=true ")
    });
}

#[test]
fn a_wrapped_command_is_held_but_not_while_the_sidecar_is_down() {
    let controller = App::answering(200, &verdict(true, "restarting"));
    let (_app, sidecar, folder) = calling(&controller);
    let probe = || {
        run(readylatch("probe live --timeout 20s -- false")
            .env("READYLATCH_STATE_DIR", folder.path()))
    };
    eventually("it is held", || probe().out.contains("3 of 4 replicas are failing"));
    drop(sidecar);
    assert_eq!(probe().code, 1);
}

#[test]
fn the_hold_needs_a_controller_and_its_address_has_no_login() {
    for (flags, error) in [("", "needs --controller"), ("--controller me:hunter2@a", "HOST:PORT")] {
        let ran =
            run(&mut readylatch(&format!("serve --ready tcp://:1 --hold-when peers {flags}")));
        assert_has(&ran.err, error);
        assert!(ran.code == 2 && !ran.err.contains("hunter2"), "{}", ran.err);
    }
}

#[cfg(feature = "kube")]
#[test]
fn a_pod_speaks_only_for_itself_and_a_flood_of_tokens_does_not_reach_the_api_server() {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    use crate::support::{
        fleet, http,
        webhook::{Controller, api_answer, kubeconfig_of, listing},
    };

    let pods = ["shop-1", "shop-2", "shop-3"].map(|name| {
        let mut pod = fleet::pod(name);
        pod["metadata"]["uid"] = name.into();
        pod["spec"]["containers"][0]["livenessProbe"] = json!({"periodSeconds": 3600});
        let source = json!({"serviceAccountToken": {"audience": "readylatch.internal"}});
        pod["spec"]["volumes"] = json!([{"projected": {"sources": [source]}}]);
        pod
    });
    let api_server = App::with_routes(&listing(&pods, &[]));
    let vouch_for = |uid: &str| {
        let user = json!({"extra": {"authentication.kubernetes.io/pod-uid": [uid]}});
        let review = json!({"metadata": {}, "status": {"authenticated": true, "audiences": ["readylatch.internal"], "user": user}});
        let mut routes = listing(&pods, &[]);
        routes["/apis/authentication.k8s.io/v1/tokenreviews?"] = api_answer(&review);
        api_server.set_routes(&routes);
    };
    let reviews =
        || api_server.requests().iter().filter(|it| it[0].contains("tokenreviews")).count();
    let controller = Controller::start(kubeconfig_of(&api_server.url("")).path());
    eventually("it is ready", || controller.get("/readyz").code == 200);
    let post = |query: &str, pod: &str, signature: usize| {
        let claims = json!({"exp": u32::MAX, "kubernetes.io": {"namespace": "prod", "pod": {"name": pod, "uid": pod}}});
        let token = format!("a.{}.{signature}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
        http::request(
            controller.health,
            &format!("POST /peers?{query}"),
            &format!("Authorization: Bearer {token}\r\n"),
        )
        .unwrap()
    };
    let call = |pod: &str, signature| post("container=app", pod, signature);

    assert_eq!(
        http::request(controller.health, "POST /peers?container=app", "").unwrap().code,
        401
    );
    assert!((0..50).all(|n| call("no-such-pod", n).code == 401));
    assert_eq!(reviews(), 0);
    vouch_for("shop-1");
    assert!((0..50).all(|_| call("shop-1", 0).json()["failing"] == 1));
    assert_eq!(reviews(), 1);

    let started = std::time::Instant::now();
    assert!((0..200).all(|n| [401, 429].contains(&call(["shop-2", "shop-3"][n % 2], n).code)));
    assert!(reviews() as u64 <= 2 + started.elapsed().as_secs() / 5);
    assert_eq!(
        call("shop-1", 0).json(),
        json!({"is_held": false, "failing": 1, "replicas": 3, "canary": null})
    );

    vouch_for("shop-2");
    eventually("a genuine token is heard", || {
        post("container=app&is_booting=true", "shop-2", 0).code == 200
    });
    assert_eq!(call("shop-1", 0).json()["failing"], 1, "a boot is no failure");
    call("shop-2", 0);
    assert_eq!(call("shop-1", 0).json()["failing"], 2);
}
