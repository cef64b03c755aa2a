//! Someone else's mutating webhook, which the API server calls after ours.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::{namespace::Namespace, support::webhook::provider};

/// Changes a pod, or refuses it.
type Rule = fn(&mut Value) -> Result<(), &'static str>;

/// It applies to the pods of that namespace, until it is dropped.
pub(crate) struct OtherWebhook<'a>(&'a Namespace);

impl<'a> OtherWebhook<'a> {
    pub(crate) fn start(namespace: &'a Namespace, rule: Rule) -> Self {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config =
            config.with_single_cert(vec![made.cert.der().clone()], made.signing_key.into());
        let (config, listener) =
            (Arc::new(config.unwrap()), TcpListener::bind("127.0.0.1:0").unwrap());
        let url = format!("https://{}/", listener.local_addr().unwrap());
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take(10_000) {
                let connection = ServerConnection::new(config.clone()).unwrap();
                thread::spawn(move || answer(StreamOwned::new(connection, socket), rule));
            }
        });
        let rules = json!([{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}]);
        namespace.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": namespace.name},
            "webhooks": [{
                "name": "other.readylatch.test", "rules": rules, "sideEffects": "None", "admissionReviewVersions": ["v1"],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
                "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(made.cert.pem())},
            }],
        }));
        Self(namespace)
    }
}

impl Drop for OtherWebhook<'_> {
    fn drop(&mut self) {
        self.0
            .command(&format!("delete mutatingwebhookconfiguration {}", self.0.name))
            .output()
            .ok();
    }
}

fn answer(stream: StreamOwned<ServerConnection, TcpStream>, rule: Rule) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let head =
        Vec::from_iter((&mut stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()));
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    let request = serde_json::from_slice::<Value>(&body)?["request"].take();
    let mut pod = request["object"].clone();
    let response = match rule(&mut pod) {
        Ok(()) => {
            let patch = json!(json_patch::diff(&request["object"], &pod)).to_string();
            json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch)})
        }
        Err(why) => json!({"uid": request["uid"], "allowed": false, "status": {"message": why}}),
    };
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    let (review, head) = (
        review.to_string(),
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json",
    );
    write!(stream.get_mut(), "{head}\r\nContent-Length: {}\r\n\r\n{review}", review.len())?;
    stream.get_mut().flush()
}
