//! The AdmissionReview of admission.k8s.io/v1, as far as we read and write it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::admission::Outcome;
use crate::{api::text, kube::inject::Get};

#[derive(Deserialize)]
pub struct Review {
    pub request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    uid: String,
    operation: Option<String>,
    sub_resource: Option<String>,
    /// A controller's pod does not have its own yet.
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub object: Value,
}

impl Request {
    /// Our configuration asks for nothing else, but someone may have edited it.
    pub fn creates_a_pod(&self) -> bool {
        self.operation.as_deref() == Some("CREATE")
            && self.sub_resource.as_deref().is_none_or(str::is_empty)
            && self.object.at("kind") == "Pod"
    }

    /// For the log. A controller's pod has only the start of its name yet.
    pub fn pod_name(&self) -> String {
        let names = ["name", "generateName"].map(|key| self.object.at("metadata").at(key).as_str());
        let name = names.into_iter().flatten().next().unwrap_or_default();
        text::one_line(&format!("{}/{name}", self.namespace), 320)
    }

    pub fn answer(&self, Outcome { patch, warning, .. }: &Outcome) -> Value {
        let mut response = vec![("uid", json!(self.uid)), ("allowed", json!(true))];
        if !patch.is_empty() {
            let patch = BASE64_STANDARD.encode(json!(patch).to_string());
            response.extend([("patchType", json!("JSONPatch")), ("patch", json!(patch))]);
        }
        response
            .extend(warning.iter().map(|it| ("warnings", json!([format!("readylatch: {it}")]))));
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": Value::from_iter(response)})
    }
}
