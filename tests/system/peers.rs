//! gRPC and TLS against implementations that share no code with ours.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{Command, Stdio},
};

use serde_json::json;

use crate::support::{
    app::App,
    assert_has, in_project,
    process::{Running, readylatch, run},
    sidecar::Sidecar,
};

fn grpcio(arguments: &[&str]) -> Command {
    let mut python = Command::new("python3");
    python.arg(in_project("tests/system/grpc_peer.py")).args(arguments);
    python
}

/// For a server that prints its address as the last word of a line.
fn listening(command: &mut Command) -> (Running, SocketAddr) {
    let mut server = Running::start(command.stdout(Stdio::piped()).stderr(Stdio::null()));
    let lines = BufReader::new(server.0.stdout.as_mut().unwrap()).lines();
    let address = lines.map(Result::unwrap).find_map(|line| line.rsplit(' ').next()?.parse().ok());
    (server, address.unwrap())
}

fn check(url: String) -> String {
    run(&mut readylatch(&format!("check --timeout 20s {url}"))).out
}

#[test]
fn each_answer_of_a_grpcio_server_is_named() {
    let [(_plain, plain), (_tls, tls), (_bare, bare)] =
        ["plain", "tls", "bare"].map(|kind| listening(&mut grpcio(&["serve", kind])));
    for (url, said) in [
        (format!("grpc://{plain}"), "pass"),
        (format!("grpcs://{tls}"), "pass"),
        (format!("grpc://{plain}/db"), "(not_serving)"),
        (format!("grpcs://{tls}/db"), "(not_serving)"),
        (format!("grpc://{plain}/nobody"), "(unknown_service)"),
        (format!("grpc://{bare}"), "(no_health_service)"),
        (format!("grpc://{tls}"), "speaks only TLS"),
        (format!("grpcs://{plain}"), "answered without TLS"),
    ] {
        assert_has(&check(url), said);
    }
}

#[test]
fn a_grpcio_client_gets_the_apps_words_from_us() {
    let app = App::answering(503, "rebuilding índex, 42%");
    let sidecar = Sidecar::start(&format!("--ready {}", app.url("/")));
    let ask = |service| run(&mut grpcio(&["ask", &sidecar.address.to_string(), service])).ok();
    let failure = format!("UNAVAILABLE GET {} answered 503: rebuilding índex, 42%\n", app.url("/"));
    assert_eq!(ask("app/readyz"), failure);
    assert_eq!(ask("livez"), "SERVING\n");
}

fn openssl_server(flags: &str) -> Command {
    let mut openssl = Command::new("openssl");
    openssl.args(format!("s_server -www -accept 127.0.0.1:0 {flags}").split(' '));
    openssl
}

#[test]
fn any_key_that_go_accepts_will_do_in_either_version_of_tls() {
    let folder = tempfile::tempdir().unwrap();
    for key in ["rsa:1024", "rsa:2048", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-521"] {
        let make = format!("req -x509 -nodes -subj /CN=a -keyout k -out c -newkey {key}");
        run(Command::new("openssl").args(make.split(' ')).current_dir(&folder)).ok();
        for version in ["-tls1_2", "-tls1_3", "-tls1_2 -groups P-521", "-tls1_3 -groups P-521"] {
            let flags = format!("-cert c -key k -cipher DEFAULT@SECLEVEL=0 {version}");
            let (_server, address) = listening(openssl_server(&flags).current_dir(&folder));
            let said = check(format!("https://{address}"));
            assert!(said.starts_with("pass"), "{key} {version}: {said}");
        }
    }
}

#[test]
fn a_client_certificate_is_sent_only_if_one_is_configured() {
    let folder = in_project("tests/fixtures/tls");
    let flags = "-cert self-signed.pem -key key.pem -CAfile ca.pem -Verify 1 -verify_return_error";
    let (_server, address) = listening(openssl_server(flags).current_dir(&folder));
    let verdict = |tls| {
        let get = json!({"port": address.port(), "scheme": "HTTPS"});
        Sidecar::with_check(&json!({"httpGet": get, "tls": tls})).verdict("/readyz")
    };
    assert_has(&verdict(json!({})), "502 fail");
    let identity =
        json!({"certFile": format!("{folder}/signed.pem"), "keyFile": format!("{folder}/key.pem")});
    assert_eq!(verdict(identity), "200 pass");
}
